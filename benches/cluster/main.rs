//! Benchmarks of the service, with real processes: `cargo bench --bench cluster -- NAME [KEYS]`.
//! `docs/performance.md` says what each measures.

mod crowd;
#[path = "../../tests/cluster/harness.rs"]
#[expect(dead_code, reason = "the tests use the rest")]
mod harness;
#[path = "../../tests/e2e/support.rs"]
#[expect(dead_code, reason = "the tests use the rest")]
mod support;

use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::Value;
use willis_report::Stretch;

use self::harness::{Cluster, ENDLESS, eventually, step};
use self::support::Lab;

const MODEL: &str = "architecture = 'unet-2d'\nrecipe = 'slices'\nbatch = 24";
const NAMES: [&str; 3] = ["a", "b", "c"];
const KILL_INTERVAL: Duration = Duration::from_secs(15);

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|own| own != "--bench").collect();
    let keys =
        |default: &str| arguments.get(1).map_or(default.into(), |keys| keys.replace(';', "\n"));
    match arguments.first().map(String::as_str) {
        Some("faults") => faults(&keys("size = [64, 64]")),
        Some("scaling") => scaling(&keys("size = [224, 224]\nsteps = 7")),
        Some("crowd") => crowd::measure(),
        _ => eprintln!("name a benchmark: faults, scaling or crowd"),
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

fn range(values: &[f64], digits: usize) -> String {
    let (least, most) =
        values.iter().fold((f64::MAX, 0f64), |(least, most), &own| (least.min(own), most.max(own)));
    format!(
        "median {:.digits$}, from {least:.digits$} to {most:.digits$}, of {}",
        median(values.into()),
        values.len()
    )
}

/// Steps a second of one and of two workers, each with one thread, in turn.
fn scaling(keys: &str) {
    let lab = Lab::with_data("isles");
    lab.study_with("data", "folds = 'all'", &format!("{MODEL}\n{keys}"));
    let round = |round: usize| {
        let [one, two] = [1, 2].map(|workers| {
            let run = lab.train(&format!("store-{round}-{workers}"), workers);
            let Stretch { to_step, times, .. } =
                serde_json::from_value(run["generations"][0].clone()).unwrap();
            24.0 * (to_step - 1) as f64 / (times[1] - times[0])
        });
        println!("samples/s: {one:.2} with one worker, {two:.2} with two");
        two / one
    };
    println!("ratio: {}", range(&Vec::from_iter((0..3).map(round)), 3));
}

/// How soon a gang of three steps again, and what repeated kills cost it.
fn faults(keys: &str) {
    let cluster = Cluster::start();
    cluster.lab.study_with("data", "folds = 'all'", &format!("{MODEL}\n{ENDLESS}\n{keys}"));
    let mut workers = NAMES.map(|name| cluster.worker(name));
    cluster.json("submit study.toml");
    let now = || willis_proto::now().as_secs_f64();
    let throughput = |work: &mut dyn FnMut()| {
        let (before, began) = (step(&cluster.json("status test")["runs"][0]), Instant::now());
        work();
        24.0 * (step(&cluster.json("status test")["runs"][0]) - before) as f64
            / began.elapsed().as_secs_f64()
    };
    cluster.stepping("test", &NAMES, 10);
    let (mut calm, mut disturbed, mut kills, mut hangs) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    // In turn, as the speed of a shared machine drifts.
    for _ in 0..3 {
        calm.push(throughput(&mut || sleep(3 * KILL_INTERVAL)));
        disturbed.push(throughput(&mut || {
            for (worker, name) in workers.iter_mut().zip(NAMES) {
                kills.push((now(), name));
                worker.signal(Signal::SIGKILL);
                sleep(Duration::from_secs(1));
                *worker = cluster.worker(name);
                sleep(KILL_INTERVAL - Duration::from_secs(1));
            }
        }));
    }
    for (worker, name) in workers.iter().zip(NAMES) {
        hangs.push((now(), name));
        worker.signal(Signal::SIGSTOP);
        sleep(Duration::from_secs(12));
        worker.signal(Signal::SIGCONT);
        sleep(Duration::from_secs(5));
    }
    cluster.json("cancel test");

    let folder = cluster.lab.path("store/studies/test/runs/unet-2d/seed-1/fold-0/checkpoints");
    let stretches = eventually("the last checkpoint", || {
        let files = std::fs::read_dir(&folder)
            .ok()?
            .filter_map(|file| std::fs::read(file.ok()?.path()).ok());
        let mut histories = files.filter_map(|file| {
            serde_json::from_value::<Vec<Stretch>>(
                serde_json::from_slice::<Value>(&file).ok()?["body"]["history"]["stretches"].take(),
            )
            .ok()
        });
        histories.find(|own| own.last().is_some_and(|last| last.times[1] > hangs[2].0 + 15.0))
    });
    for (fault, times) in [("kill", &kills), ("hang", &hangs)] {
        let gap = |&(time, name): &(f64, &str)| {
            let before = stretches.iter().rfind(|own| own.times[0] < time)?;
            let after =
                stretches.iter().find(|own| own.times[0] > time && own.gang != before.gang)?;
            before.workers.iter().any(|own| own == name).then_some(after.times[0] - time)
        };
        println!(
            "seconds from a {fault} to the end of the next step: {}",
            range(&Vec::from_iter(times.iter().filter_map(gap)), 2)
        );
    }
    let share = disturbed.iter().sum::<f64>() / calm.iter().sum::<f64>();
    println!(
        "samples/s undisturbed: {}\nwith kills: {}\nshare: {share:.3}",
        range(&calm, 1),
        range(&disturbed, 1)
    );
}
