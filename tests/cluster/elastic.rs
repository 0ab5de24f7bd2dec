//! Workers and coordinators that come and go, one at a time.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::harness::{Cluster, ENDLESS, eventually, step};

#[test]
fn a_gang_outlives_a_kill_and_a_hang_without_the_store() {
    let cluster = Cluster::start();
    let (a, b) = (cluster.worker("a"), cluster.worker("b"));
    cluster.submit("s", &format!("{ENDLESS}\nmin_workers = 2\nmax_workers = 2"));
    let run = cluster.stepping("s", &["a", "b"], 0);
    let joins = |name: &str| {
        let worker = cluster.worker(name);
        eventually("it joins", || {
            cluster
                .log("coordinator")
                .contains(&format!(" {name} has joined"))
                .then_some(worker.0.id())
        });
        worker
    };
    let _c = joins("c");
    drop(a);
    let run = cluster.stepping("s", &["b", "c"], step(&run));
    let _d = joins("d");
    b.signal(Signal::SIGSTOP);
    let run = cluster.stepping("s", &["c", "d"], step(&run));
    assert_eq!(run["resumed_from"], Value::Null);
    b.signal(Signal::SIGCONT);
    eventually("it is back", || {
        (cluster.json("status")["workers"].as_array()?.len() == 3).then_some(())
    });
}

#[test]
fn sigterm_and_drain_lose_no_step() {
    let mut cluster = Cluster::start();
    let a = cluster.worker("a");
    cluster.submit("s", ENDLESS);
    let before = step(&cluster.stepping("s", &["a"], 0));
    a.signal(Signal::SIGTERM);
    assert!(a.end().success());
    let saved: u64 =
        cluster.log("a").split_once("saved at step ").unwrap().1.trim().parse().unwrap();
    let b = cluster.worker("b");
    assert!(saved >= before && cluster.stepping("s", &["b"], saved)["resumed_from"] == saved);

    cluster.refuses("drain b", &["only an admin"]);
    cluster.token = cluster.token_for("submitter --user lab");
    cluster.refuses("drain nobody", &["no worker is named"]);
    cluster.json("drain b");
    assert!(cluster.log("b").contains("saved at step"));
    drop(b);
    cluster.restart();
    let _b = cluster.worker("b");
    eventually("it is still drained", || {
        (cluster.json("status")["workers"][0]["state"] == "drained").then_some(())
    });
    cluster.json("undrain b");
    assert!(cluster.stepping("s", &["b"], saved)["resumed_from"].as_u64() > Some(saved));
}

#[test]
fn a_gang_trains_on_without_its_coordinator_and_saves_if_it_breaks() {
    let mut cluster = Cluster::start();
    let (_a, b) = (cluster.worker("a"), cluster.worker("b"));
    cluster.submit("s", &format!("{ENDLESS}\nmin_workers = 2"));
    let before = step(&cluster.stepping("s", &["a", "b"], 0));
    cluster.restart();
    let run = cluster.stepping("s", &["a", "b"], before);
    assert_eq!(run["resumed_from"], Value::Null);

    // Nor does adding to its study disturb it.
    cluster.submit("s", &format!("{ENDLESS}\nmin_workers = 2\nseeds = [1, 2]"));
    let run = cluster.stepping("s", &["a", "b"], step(&run));
    assert_eq!(run["resumed_from"], Value::Null);

    cluster.coordinator = None;
    std::thread::sleep(std::time::Duration::from_secs(1));
    drop(b);
    let saved: u64 = eventually("it saves", || {
        cluster.log("a").split_once("saved at step ")?.1.lines().next()?.parse().ok()
    });
    assert!(saved > step(&run));
}

#[test]
fn the_older_of_two_coordinators_ends() {
    let mut cluster = Cluster::start();
    cluster.submit("s", "steps = 5");
    // One that cannot listen displaces nobody.
    assert!(!cluster.spawn_coordinator(&cluster.listen, "second").end().success());
    cluster.json("cancel s");
    let older = cluster.coordinator.take().unwrap();
    cluster.listen = "127.0.0.1:0".into();
    cluster.restart();
    assert!(
        !older.end().success()
            && cluster.log("coordinator").contains("a newer coordinator has taken over")
    );
    assert_eq!(cluster.json("status s")["state"], "cancelled");
}

#[test]
fn a_worker_that_advertises_a_wrong_address_is_left_out_of_gangs() {
    let cluster = Cluster::start();
    // Bound but not listening, so that it refuses every caller.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let flags = format!(" --listen 127.0.0.1:0 --advertise {}", closed.local_addr().unwrap());
    let _workers =
        [cluster.worker("a"), cluster.spawn(&mut cluster.worker_command("b", &flags), "b")];
    cluster.submit("s", &format!("{ENDLESS}\nmin_workers = 2"));
    cluster.run_when("s", "it says why", |run| {
        run["reason"].as_str().is_some_and(|own| own.contains("reach each other"))
    });
    assert!(cluster.text("logs s").contains("b at 127.0.0.1:"));
    let _c = cluster.worker("c");
    cluster.stepping("s", &["a", "c"], 0);
}

#[test]
fn logs_in_json_carry_the_study_run_generation_and_rank() {
    let mut cluster = Cluster::start();
    cluster.environment.push(("WILLIS_LOG_FORMAT", "json".into()));
    let worker = cluster.worker("a");
    cluster.submit("s", ENDLESS);
    cluster.stepping("s", &["a"], 0);
    worker.signal(Signal::SIGTERM);
    worker.end();
    let lines: Vec<Value> =
        cluster.log("a").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let expected = serde_json::json!({ "name": "gang", "study": "s", "run": "unet-2d fold 0 seed 1", "generation": 1, "rank": 0 });
    assert_eq!(lines.last().unwrap()["spans"][0], expected);
}
