//! Hosts on a bridge, and a link to the store that can be cut. These tests run inside
//! `.ci/with-network`, whose namespace has no way out.

use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::harness::{Cluster, Process, eventually};
use crate::support::Lab;

/// The test's own namespace is the host with the number 1.
pub struct Network {
    subnet: u8,
    /// Each holds the namespace of a host, numbered from 2.
    hosts: Vec<Process>,
}

fn run(command: &str) {
    assert!(std::env::var_os("WILLIS_TEST_NETWORK").is_some(), "run this inside .ci/with-network");
    assert!(Command::new("sh").args(["-ec", command]).status().unwrap().success(), "{command}");
}

impl Network {
    pub fn new(hosts: usize) -> Self {
        static SUBNETS: AtomicU8 = AtomicU8::new(0);
        let subnet = SUBNETS.fetch_add(1, Ordering::Relaxed);
        let mut network = Self { subnet, hosts: Vec::new() };
        run(&format!(
            "ip link add hub{subnet} type bridge; ip address add {}/24 dev hub{subnet}; ip link set hub{subnet} up",
            network.hub()
        ));
        for host in 0..hosts {
            let holder = Process(
                Command::new("unshare").args(["--net", "sleep", "infinity"]).spawn().unwrap(),
            );
            let (pid, port) = (holder.0.id(), format!("port{subnet}-{host}"));
            let namespace =
                |process: &str| std::fs::read_link(format!("/proc/{process}/ns/net")).unwrap();
            eventually("a namespace", || {
                (namespace(&pid.to_string()) != namespace("self")).then_some(())
            });
            run(&format!(
                "ip link add {port} type veth peer name eth0 netns {pid}; ip link set {port} master hub{subnet} up"
            ));
            network.hosts.push(holder);
            network.run_on(
                host,
                &format!(
                    "ip link set lo up; ip address add {}/24 dev eth0; ip link set eth0 up",
                    network.address(host)
                ),
            );
        }
        network
    }

    pub fn hub(&self) -> String {
        format!("10.77.{}.1", self.subnet)
    }

    pub fn address(&self, host: usize) -> String {
        format!("10.77.{}.{}", self.subnet, host + 2)
    }

    pub fn run_on(&self, host: usize, command: &str) {
        run(&format!("nsenter --net --target {} sh -ec '{command}'", self.hosts[host].0.id()));
    }

    /// The same command, on a host.
    pub fn moved(&self, host: usize, command: &Command) -> Command {
        let mut moved = Command::new("nsenter");
        moved
            .args(["--net", "--target", &self.hosts[host].0.id().to_string()])
            .arg(command.get_program());
        moved.args(command.get_args()).current_dir(command.get_current_dir().unwrap());
        moved.envs(command.get_envs().filter_map(|(key, value)| Some((key, value?))));
        moved
    }

    /// Makes a host's packets to these addresses vanish without a word, or arrive again.
    pub fn set_cut(&self, host: usize, addresses: &[String], is_cut: bool) {
        for address in addresses {
            let change = if is_cut {
                format!("replace {address} lladdr 02:00:00:00:00:01")
            } else {
                format!("del {address}")
            };
            self.run_on(host, &format!("ip neighbour {change} dev eth0"));
        }
    }
}

/// Passes connections on to the S3 server of the tests.
pub struct StoreLink {
    pub endpoint: String,
    is_up: watch::Sender<bool>,
}

impl StoreLink {
    pub async fn open(host: &str) -> Self {
        let server = std::env::var("AWS_ENDPOINT").unwrap().replace("http://", "");
        let (listener, is_up) =
            (TcpListener::bind((host, 0)).await.unwrap(), watch::Sender::new(true));
        let link = Self {
            endpoint: format!("http://{}", listener.local_addr().unwrap()),
            is_up: is_up.clone(),
        };
        tokio::spawn(async move {
            while let Ok((mut caller, _)) = listener.accept().await {
                let (mut is_up, mut server) =
                    (is_up.subscribe(), TcpStream::connect(&server).await.unwrap());
                [&caller, &server].iter().for_each(|stream| drop(stream.set_nodelay(true)));
                tokio::spawn(async move {
                    tokio::select! {
                        biased;
                        _ = is_up.wait_for(|is_up| !is_up) => {}
                        _ = tokio::io::copy_bidirectional(&mut caller, &mut server) => {}
                    }
                });
            }
        });
        link
    }

    /// While it is down, requests are cut off wherever they are.
    pub fn set_up(&self, is_up: bool) {
        self.is_up.send_replace(is_up);
    }
}

#[test]
#[ignore = "needs .ci/with-network"]
fn a_full_disk_fails_the_run_by_name_and_resume_goes_on() {
    let lab = Lab::with_data("isles");
    let store = lab.path("store").display().to_string();
    run(&format!("mkdir '{store}'; mount -t tmpfs -o size=16m tmpfs '{store}'"));
    let mut cluster = Cluster::plan(lab);
    cluster.restart();
    let worker = cluster.worker("a");
    cluster.submit("s", &format!("{}\ncheckpoint_every = 100", crate::harness::ENDLESS));
    cluster.stepping("s", &["a"], 200);
    eventually("the disk stays full", || {
        run(&format!("cat /dev/zero >>'{store}/ballast' 2>/dev/null || true"));
        (cluster.json("status s")["state"] == "failed").then_some(())
    });
    cluster.refuses("status s --watch", &["disk is full"]);
    run(&format!("rm '{store}/ballast'"));
    cluster.json("resume s");
    assert!(cluster.stepping("s", &["a"], 200)["resumed_from"].as_u64() >= Some(100));
    drop(worker);
    run(&format!("umount --lazy '{store}'"));
}
