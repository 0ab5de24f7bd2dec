//! Studies, one after another, under seeded faults that overlap.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::Value;
use willis_random::{Key, Stream};

use crate::harness::{Cluster, Process};
use crate::network::{Network, StoreLink};
use crate::replay;
use crate::support::Lab;

const WORKERS: usize = 4;
/// Once the faults are over.
const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    /// A new one joins when it ends.
    KillWorker(usize),
    TerminateWorker(usize),
    StopWorker(usize),
    KillCoordinator,
    StopCoordinator,
    CutStore,
    /// From the other workers, from the coordinator and the store, or from all.
    CutHost(usize, [bool; 2]),
}

impl Fault {
    /// With its length in seconds. Long ones outlast the time-outs, and short ones do not.
    fn draw(stream: &mut Stream, has_network: bool) -> (Self, f64) {
        let (worker, [short, long]) =
            (stream.below(WORKERS), [2.0, 9.0].map(|most| stream.between(0.0, most)));
        match stream.below(if has_network { 12 } else { 8 }) {
            0..=2 => (Self::KillWorker(worker), short),
            3 => (Self::TerminateWorker(worker), short),
            4 => (Self::StopWorker(worker), long),
            5 | 6 => (Self::KillCoordinator, short),
            7 => (Self::StopCoordinator, long),
            8 | 9 => (Self::CutStore, long),
            _ => (
                Self::CutHost(
                    worker,
                    [[true, false], [false, true], [true, true]][stream.below(3)],
                ),
                long,
            ),
        }
    }

    /// What it happens to. That takes one fault at a time.
    fn target(self) -> usize {
        match self {
            Self::KillWorker(worker) | Self::TerminateWorker(worker) | Self::StopWorker(worker) => {
                worker
            }
            Self::CutHost(worker, _) => WORKERS + worker,
            Self::KillCoordinator | Self::StopCoordinator => 2 * WORKERS,
            Self::CutStore => 2 * WORKERS + 1,
        }
    }
}

struct Chaos {
    workers: Vec<Process>,
    /// Those that were asked to leave.
    leaving: Vec<Process>,
    cluster: Cluster,
    network: Option<(Network, StoreLink)>,
    /// The folder or bucket of the datasets.
    data: String,
    /// The client that follows the present study.
    client: Option<Process>,
    finished: usize,
}

impl Chaos {
    fn worker(&self, index: usize) -> Process {
        let name = format!("w{index}");
        let mut command = self.cluster.worker_command(&name, "");
        if let Some((network, _)) = &self.network {
            command = network.moved(index, &command);
        }
        self.cluster.spawn(&mut command, &name)
    }

    fn set(&mut self, fault: Fault, begins: bool) {
        let pause = if begins { Signal::SIGSTOP } else { Signal::SIGCONT };
        match (fault, &self.network) {
            (Fault::KillWorker(index), _) if begins => self.workers[index].signal(Signal::SIGKILL),
            (Fault::TerminateWorker(index), _) if begins => {
                self.workers[index].signal(Signal::SIGTERM)
            }
            (Fault::KillWorker(index) | Fault::TerminateWorker(index), _) => {
                let newcomer = self.worker(index);
                self.leaving.push(std::mem::replace(&mut self.workers[index], newcomer));
            }
            (Fault::StopWorker(index), _) => self.workers[index].signal(pause),
            (Fault::KillCoordinator, _) => {
                self.cluster.coordinator = (!begins)
                    .then(|| self.cluster.spawn_coordinator(&self.cluster.listen, "coordinator"));
            }
            (Fault::StopCoordinator, _) => self.cluster.coordinator.as_ref().unwrap().signal(pause),
            (Fault::CutStore, Some((_, link))) => link.set_up(!begins),
            (Fault::CutHost(host, [from_workers, from_hub]), Some((network, _))) => {
                let others = (0..WORKERS)
                    .filter(|&other| from_workers && other != host)
                    .map(|other| network.address(other));
                network.set_cut(
                    host,
                    &Vec::from_iter(others.chain(from_hub.then(|| network.hub()))),
                    begins,
                );
            }
            _ => unreachable!("it takes a network"),
        }
    }

    /// Submits until that gets through. Returns whether a study has just finished.
    fn follow(&mut self) -> bool {
        let name = format!("s{}", self.finished);
        if let Some(client) = self.client.take_if(Process::has_ended) {
            if client.end().success() {
                self.finished += 1;
                return true;
            }
            let log = self.cluster.log(&name);
            assert!(log.lines().last().unwrap().contains("no answer from a coordinator"), "{log}");
        }
        if self.client.is_none() {
            if !self.cluster.lab.path(format!("{name}.toml")).exists() {
                self.write_study(&name);
            }
            let output =
                std::fs::File::create(self.cluster.lab.path(format!("{name}.json"))).unwrap();
            self.client = Some(self.cluster.spawn(
                self.cluster.command(&format!("submit {name}.toml --wait --json")).stdout(output),
                &name,
            ));
        }
        false
    }

    /// With scans of its own, so that faults also strike while those are prepared.
    fn write_study(&self, name: &str) {
        let (data, seed) = (format!("{}/{name}", self.data), self.finished);
        self.cluster.lab.json(&format!("phantom {data} --cases 16 --shape 40x48x32 --seed {seed}"));
        let train = "architecture = 'unet-2d'\nrecipe = 'slices'\nwidth = 4\nsize = [48, 48]\nbatch = 8\nsteps = 500\ncheckpoint_every = 100";
        let models = "[[model]]\nname = 'wide'\nmin_workers = 2\n[[model]]\nname = 'elastic'\noptimiser = 'adamw'\nlearning_rate = 1e-3";
        let text = format!(
            "name = '{name}'\ndata.path = '{data}'\nsplit = {{ folds = 2, run = [0] }}\n[train]\n{train}\n{models}"
        );
        self.cluster.lab.write(format!("{name}.toml"), text);
    }

    fn run(&mut self, faults: usize, seed: u64) {
        self.cluster.restart();
        self.workers = (0..WORKERS).map(|index| self.worker(index)).collect();
        let (mut stream, mut counts) = (Key::new(seed).stream(), BTreeMap::<String, usize>::new());
        // By target, with their ends.
        let (mut present, mut left) = (BTreeMap::<usize, (Fault, Instant)>::new(), faults);
        let mut next = (Fault::draw(&mut stream, self.network.is_some()), Instant::now());
        while !(self.follow() && left == 0 && present.is_empty()) {
            let (now, ((fault, seconds), due)) = (Instant::now(), next);
            assert!(
                now < due + PATIENCE,
                "the study does not end: {}",
                self.cluster.text("status")
            );
            for (_, (fault, _)) in Vec::from_iter(present.extract_if(.., |_, (_, end)| *end <= now))
            {
                self.set(fault, false);
            }
            if left > 0 && now >= due && !present.contains_key(&fault.target()) {
                self.set(fault, true);
                present.insert(fault.target(), (fault, now + Duration::from_secs_f64(seconds)));
                *counts
                    .entry(format!("{fault:?}").split('(').next().unwrap().into())
                    .or_default() += 1;
                left -= 1;
                next = (
                    Fault::draw(&mut stream, self.network.is_some()),
                    now + Duration::from_secs_f64(stream.between(0.0, 4.0)),
                );
            }
            self.leaving.retain_mut(|worker| !worker.has_ended());
            std::thread::sleep(Duration::from_millis(20));
        }
        assert!(
            self.workers.iter_mut().all(|worker| !worker.has_ended()),
            "a worker has ended by itself"
        );
        println!("{faults} faults, {counts:?}, in {} studies", self.finished);
    }

    async fn check(&self) {
        let (lab, mut generations) = (&self.cluster.lab, 0);
        for name in (0..self.finished).map(|number| format!("s{number}")) {
            let result: Value =
                serde_json::from_slice(&std::fs::read(lab.path(format!("{name}.json"))).unwrap())
                    .unwrap();
            replay::check_weights(&lab.path(format!("{name}.toml")), &result).await;
            for run in result["runs"].as_array().unwrap() {
                let mut score = lab.command(&format!(
                    "score --json --only-predicted --truth {}/{name} --prediction",
                    self.data
                ));
                let scored: Value = serde_json::from_slice(
                    &score.arg(run["predictions"].as_str().unwrap()).output().unwrap().stdout,
                )
                .unwrap();
                assert!(run["state"] == "finished" && run["dataset"]["1"]["cases"] == 8);
                assert_eq!(
                    (&scored["dataset"], &scored["cases"]),
                    (&run["dataset"], &run["cases"])
                );
                generations += run["generations"].as_array().unwrap().len();
            }
        }
        println!("{} runs took their steps in {generations} generations", 2 * self.finished);
        assert!(generations > 2 * self.finished, "no fault has struck a gang");
    }
}

async fn survive(
    cluster: Cluster,
    network: Option<(Network, StoreLink)>,
    data: String,
    faults: u64,
) {
    let setting = |name, default| std::env::var(name).map_or(default, |own| own.parse().unwrap());
    let mut chaos = Chaos {
        workers: Vec::new(),
        leaving: Vec::new(),
        cluster,
        network,
        data,
        client: None,
        finished: 0,
    };
    chaos.run(setting("WILLIS_TEST_FAULTS", faults) as usize, setting("WILLIS_TEST_SEED", 1));
    chaos.workers.clear();
    chaos.check().await;
}

#[tokio::test]
async fn on_one_machine() {
    survive(Cluster::plan(Lab::with_data("isles")), None, "data".into(), 12).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs .ci/with-network and WILLIS_TEST_S3"]
async fn across_hosts_and_a_bucket() {
    let (network, bucket) = (Network::new(WORKERS), std::env::var("WILLIS_TEST_S3").unwrap());
    let (link, mut cluster) = (StoreLink::open(&network.hub()).await, Cluster::plan(Lab::new()));
    cluster.flags = format!("--store {bucket}/chaos/store --data-root {bucket}/chaos/data");
    (cluster.listen, cluster.environment) =
        (format!("{}:7457", network.hub()), vec![("AWS_ENDPOINT", link.endpoint.clone())]);
    survive(cluster, Some((network, link)), format!("{bucket}/chaos/data"), 25).await;
}
