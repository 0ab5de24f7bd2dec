//! What Slurm and Kubernetes run, without either. `tests/deploy` has the real ones.

use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::dashboard::Web;
use crate::harness::{Cluster, ENDLESS, Process, SECRET, eventually};
use crate::support::{Lab, assert_refused};

/// Starts `willis job`, and points the cluster's workers at it.
fn start_job(cluster: &mut Cluster, study: &str, log: &str) -> Process {
    let mut command =
        cluster.lab.command(&format!("job {study}.toml --store store --listen 127.0.0.1:0"));
    let job = cluster.spawn(command.env("WILLIS_SECRET", SECRET).stdout(Stdio::null()), log);
    cluster.url = eventually("the job listens", || {
        Some(cluster.log(log).split_once("listening on ")?.1.split_once(',')?.0.into())
    });
    job
}

#[test]
fn jobs_share_a_store_with_each_other_and_a_service() {
    let mut cluster = Cluster::start();
    cluster.write_study("long", ENDLESS);
    cluster.write_study("short", "steps = 5");
    let mut long = start_job(&mut cluster, "long", "long");
    let short = start_job(&mut cluster, "short", "short");
    let _worker = cluster.worker("w");
    assert!(short.end().success());
    assert!(cluster.lab.path("store/studies/short/reports/term-1/train.json").exists());
    assert!(!long.has_ended() && !cluster.coordinator.as_mut().unwrap().has_ended());

    let successor = start_job(&mut cluster, "long", "successor");
    assert_eq!(long.end().code(), Some(1));
    assert!(cluster.log("long").contains("another job has taken over"));
    successor.signal(Signal::SIGTERM);
    assert_eq!(successor.end().code(), Some(130));
}

#[test]
fn a_job_gives_up_without_workers_that_suit_it() {
    let mut cluster = Cluster::plan(Lab::with_data("isles"));
    cluster.write_study("s", "steps = 5\nmin_workers = 2");
    cluster.refuses("job s.toml --store store --listen 127.0.0.1:0 --patience 1s", &["no worker"]);

    // With a worker that is waiting for it already.
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    cluster.url = format!("http://{address}");
    let _worker = cluster.worker("w");
    eventually("it calls", || cluster.log("w").contains("trying again").then_some(()));
    let mut job =
        cluster.command(&format!("job s.toml --store store --listen {address} --patience 5s"));
    assert_refused(
        job.env("WILLIS_SECRET", SECRET),
        &["idle", "unet-2d fold 0 seed 1", "2 workers"],
    );
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "it finds processes in /proc")]
fn one_command_keeps_several_workers() {
    let cluster = Cluster::start();
    let mut create = cluster.lab.command("token create --role worker --user lab --out token");
    let printed = create.env("WILLIS_SECRET", SECRET).output().unwrap().stdout;
    assert!(!String::from_utf8(printed).unwrap().contains("willis1."));
    assert_eq!(cluster.lab.path("token").metadata().unwrap().permissions().mode() & 0o777, 0o600);

    let command = || {
        let mut command = cluster.command("worker --name w --processes 2 --threads 4");
        command.env_remove("WILLIS_TOKEN").env("WILLIS_TOKEN_FILE", "token");
        command
    };
    let await_joins = |count| {
        let joins = || cluster.log("coordinator").matches("has joined").count();
        eventually("workers join", || (joins() == count).then_some(()));
    };
    let keeper = cluster.spawn(&mut command(), "w");
    await_joins(2);
    let workers = eventually("both are listed", || {
        cluster.json("status")["workers"].as_array().filter(|all| all.len() == 2).cloned()
    });
    for (worker, name) in workers.iter().zip(["w-0", "w-1"]) {
        assert!(worker["name"] == name && worker["threads"] == 2, "{worker}");
    }

    let id = keeper.0.id();
    let children = std::fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap();
    let first = children.split(' ').next().unwrap().parse().unwrap();
    kill(Pid::from_raw(first), Signal::SIGKILL).unwrap();
    await_joins(3);
    keeper.signal(Signal::SIGTERM);
    assert!(keeper.end().success());

    // What a restart would not mend ends it.
    cluster.lab.write("token", &cluster.token);
    assert_refused(&mut command(), &["submitter cannot do that"]);
}

#[test]
fn metrics_count_and_name_nothing() {
    let mut cluster = Cluster::plan(Lab::with_data("isles"));
    let web = Web::of(&mut cluster);
    cluster.submit("private", ENDLESS);
    let _worker = cluster.worker("private");
    cluster.stepping("private", &["private"], 0);

    let (_, answer) = web.ask("GET /metrics", "");
    for line in [
        r#"willis_studies{state="running"} 1"#,
        r#"willis_studies{state="failed"} 0"#,
        r#"willis_workers{state="training"} 1"#,
        "willis_open_runs 1",
    ] {
        assert!(answer.lines().any(|own| own == line), "{line} is not in {answer}");
    }
    assert!(!answer.contains("private"));
}

#[test]
fn a_kubernetes_job_keeps_text_as_text_and_holds_no_token() {
    let mut cluster = Cluster::plan(Lab::new());
    cluster.url = "https://127.0.0.1:7457".into();
    cluster.write_study("My_Study.", "# \"$(WILLIS_SECRET)\" {{ é }} \u{2028}\nsteps = 5");
    let print = |flags: &str| cluster.text(&format!("submit My_Study..toml --kubernetes{flags}"));
    let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();

    let text = print(" --release lab --user $(WILLIS_SECRET)");
    assert!(!text.contains(&cluster.token) && text.contains("https://lab-coordinator:7457"));
    assert!(text.contains("--user=$$(WILLIS_SECRET)"));
    let job = parse(&text);
    let study = std::fs::read_to_string(cluster.lab.path("My_Study..toml")).unwrap();
    assert_eq!(job["spec"]["template"]["metadata"]["annotations"]["willis/study"], study);
    assert!(job["metadata"]["name"].as_str().unwrap().starts_with("willis-my-study-"));

    let with_token = print(" --token-secret ada --coordinator https://far:1");
    assert!(with_token.contains("https://far:1") && !with_token.contains("willis-secret"));

    let name = || parse(&print(""))["metadata"]["name"].take();
    let before = name();
    assert_eq!(name(), before);
    cluster.edit_study("My_Study.", "steps = 5", "steps = 6");
    assert_ne!(name(), before);

    cluster.edit_study("My_Study.", "steps = 6", &format!("#{}", "x".repeat(300_000)));
    cluster.refuses("submit My_Study..toml --kubernetes", &["too long for a Job"]);
    cluster.refuses("submit My_Study..toml --image other", &["--kubernetes"]);
}
