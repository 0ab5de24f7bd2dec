//! What users do with studies.

use serde_json::{Value, json};

use crate::harness::{Cluster, ENDLESS, eventually, step};
use crate::support::{isles_file, path_in, weights_file};

#[test]
fn a_submitted_study_ends_as_in_train_and_can_be_exported() {
    let cluster = Cluster::start();
    let waiting = cluster.submit("s", "steps = 20");
    assert_eq!(
        (&waiting["reason"], &waiting["report"]),
        (&json!("no worker is available"), &Value::Null)
    );
    let _worker = cluster.worker("a");
    let result = cluster.json("submit s.toml --wait");
    let (run, local) =
        (&result["runs"][0], cluster.lab.json("train s.toml --store local --threads 1"));
    assert!(
        weights_file(run) == weights_file(&local["runs"][0])
            && run["cases"] == local["runs"][0]["cases"]
    );
    for (ours, theirs) in [(&result, &local), (run, &local["runs"][0])] {
        assert!(theirs.as_object().unwrap().keys().all(|key| ours.get(key).is_some()));
    }
    assert!(run["state"] == "finished" && path_in(&result["report"]).exists());

    let listed = &cluster.json("status")["studies"][0];
    assert!(
        listed["owner"] == "ada"
            && listed["device_hours"].as_f64() > Some(0.0)
            && listed["bytes"].as_u64() > Some(10_000)
    );
    assert!(
        cluster.text("status").contains("finished")
            && cluster.text("status s.toml").contains("20/20")
    );
    let log = cluster.text("logs s --follow");
    assert!(
        log.contains("unet-2d fold 0 seed 1, generation 1: ") && log.contains("the report is"),
        "{log}"
    );

    for _ in 0..2 {
        assert!(path_in(&cluster.json("export s --out out")["report"]).exists());
    }
    std::fs::remove_dir_all(cluster.lab.path("store/studies")).unwrap();
    let case = run["cases"].as_object().unwrap().keys().next().unwrap();
    let number = case["sub-strokecase".len()..][..4].parse().unwrap();
    cluster
        .lab
        .json(&format!("predict --model out/models --out masks {}", isles_file(number, "dwi")));
    let [exported, predicted] = ["out/predictions/unet-2d/seed-1/fold-0", "masks"]
        .map(|folder| cluster.lab.scan(format!("{folder}/{case}.nii.gz")));
    assert!(exported.frames().eq(predicted.frames()));
}

#[test]
fn a_name_keeps_its_meaning_and_only_what_is_new_runs() {
    let cluster = Cluster::start();
    cluster.submit("s", "steps = 5");
    cluster.write_study("s", "steps = 6");
    cluster.refuses("submit s.toml", &["steps was 5, not 6"]);
    let _worker = cluster.worker("a");
    cluster.write_study("s", "steps = 5");
    let first = cluster.json("submit s.toml --wait");
    assert_eq!(cluster.json("submit s.toml")["report"], first["report"]);

    cluster.write_study("s", "steps = 5\nseeds = [1, 2]");
    cluster.edit_study("s", "run = [0]", "run = [0, 2]");
    let more = cluster.json("submit s.toml --wait");
    assert_eq!(more["runs"].as_array().unwrap().len(), 4);
    assert_eq!(more["runs"][0]["generations"], first["runs"][0]["generations"]);
    assert_eq!(cluster.json("status")["studies"].as_array().unwrap().len(), 1);

    cluster.lab.edit(&isles_file(2, "dwi"), |index, value| value + f32::from(index == 0));
    cluster.refuses("submit s.toml", &["strokecase0002", "has changed"]);
    assert_eq!(cluster.json("status s")["state"], "finished");
}

#[test]
fn a_study_is_cancelled_resumed_deleted_and_collected() {
    let mut cluster = Cluster::start();
    let _worker = cluster.worker("a");
    cluster.submit("s", ENDLESS);
    let before = step(&cluster.stepping("s", &["a"], 0));
    cluster.refuses("delete s", &["willis cancel s"]);
    assert_eq!(cluster.json("cancel s")["runs"][0]["state"], "cancelled");
    cluster.refuses("status s --watch", &["ada has cancelled it"]);
    cluster.restart();
    assert_eq!(cluster.json("status s")["state"], "cancelled");
    eventually("the worker is idle", || {
        (cluster.json("status")["workers"][0]["state"] == "idle").then_some(())
    });
    cluster.json("resume s");
    assert!(cluster.stepping("s", &["a"], before)["resumed_from"].as_u64() >= Some(before));

    cluster.token = cluster.token_for("admin --user root");
    assert_eq!(cluster.json("gc")["files"], 0);
    cluster.json("cancel s");
    assert!(cluster.json("delete s")["files"].as_u64() > Some(0));
    cluster.refuses("status s", &["no study"]);
    let prepared =
        |cluster: &Cluster| std::fs::read_dir(cluster.lab.path("store/prepared")).unwrap().count();
    assert!(
        cluster.json("gc --dry-run")["bytes"].as_u64() > Some(10_000) && prepared(&cluster) == 12
    );
    cluster.json("gc");
    assert_eq!(prepared(&cluster), 0);

    // Under the same name, it starts from nothing.
    cluster.write_study("s", "steps = 3\nlearning_rate = 0.01");
    assert_eq!(cluster.json("submit s.toml --wait")["runs"][0]["resumed_from"], Value::Null);
}

#[test]
fn a_run_that_diverges_harms_no_other_and_is_not_tried_again() {
    let mut cluster = Cluster::start();
    let _worker = cluster.worker("a");
    cluster.write_study("s", "architecture = 'unet-2d'\nrecipe = 'slices'");
    let bad =
        "[[model]]\nname = 'bad'\nwidth = 4\nsize = [16, 16]\nlearning_rate = 1e30\nsteps = 50";
    cluster.edit_study("s", "[[model]]", &format!("{bad}\n[[model]]\n{ENDLESS}"));
    cluster.json("submit s.toml");
    for _ in 0..2 {
        let runs = eventually("the second run trains", || {
            Some(cluster.json("status s")["runs"].take())
                .filter(|runs| runs[0]["state"] == "failed" && runs[1]["step"].as_u64() > Some(0))
        });
        let reason = runs[0]["reason"].as_str().unwrap();
        assert!(
            reason.contains("not finite in step") && reason.contains("sub-strokecase"),
            "{reason}"
        );
        cluster.restart();
    }
    assert_eq!(
        cluster
            .log("coordinator")
            .matches("bad fold 0 seed 1\" generation=1}: generation 1 is")
            .count(),
        1
    );
}

#[test]
fn a_higher_priority_and_another_user_displace_runs_through_checkpoints() {
    let mut cluster = Cluster::start();
    let _workers = ["a", "b"].map(|name| cluster.worker(name));
    cluster.submit("long", &format!("{ENDLESS}\nseeds = [1, 2, 3]"));
    let steps = |cluster: &Cluster| {
        let status = cluster.json("status long");
        [0, 1].map(|run| status["runs"][run]["step"].as_u64().unwrap_or(0))
    };
    eventually("two runs step", || (!steps(&cluster).contains(&0)).then_some(()));
    let third = eventually("a forecast", || {
        Some(cluster.json("status long")["runs"][2].take())
            .filter(|run| run["seconds_left"].is_number())
    });
    assert_eq!(third["reason"], "the workers that suit it are busy");

    let mut before = steps(&cluster)[1];
    for (user, keys) in [("ada", "steps = 5\npriority = 1"), ("bo", "steps = 5")] {
        cluster.token = cluster.token_for(&format!("submitter --user {user}"));
        cluster.write_study(user, keys);
        cluster.json(&format!("submit {user}.toml --wait"));
        before = eventually("it resumes", || {
            let run = cluster.json("status long")["runs"][1].take();
            (run["resumed_from"].as_u64() >= Some(before)
                && run["resumed_from"].as_u64() < Some(step(&run)))
            .then(|| step(&run))
        });
    }
    assert!(cluster.json("status long")["runs"][0]["resumed_from"].is_null());
}

#[test]
fn results_outlast_late_data_a_moved_store_and_gc() {
    let mut cluster = Cluster::plan(crate::support::Lab::with_data("isles"));
    cluster.lab.json("phantom held-out --cases 2 --shape 20x24x16 --seed 9");
    cluster.flags += " --data-root held-out";
    cluster.restart();
    cluster.write_study("s", "steps = 5");
    cluster.edit_study("s", "'data'", "'data'\ndata.test = 'held-out'");
    cluster.json("submit s.toml");
    let rename = |cluster: &Cluster, from, to| {
        std::fs::rename(cluster.lab.path(from), cluster.lab.path(to)).unwrap()
    };
    rename(&cluster, "held-out", "away");
    std::fs::create_dir(cluster.lab.path("held-out")).unwrap();
    cluster.restart();
    eventually("it waits", || {
        cluster.text("status s").contains("waiting for its data").then_some(())
    });
    rename(&cluster, "away", "held-out");
    let worker = cluster.worker("a");
    cluster.json("status s --watch");

    drop((worker, cluster.coordinator.take()));
    rename(&cluster, "store", "moved");
    cluster.flags = cluster.flags.replace("store store", "store moved");
    cluster.restart();
    let [notes, left_over] = ["notes/a.txt", "bundle-0abc/weights.safetensors"]
        .map(|name| format!("moved/studies/s/runs/unet-2d/seed-1/fold-0/{name}"));
    [&notes, &left_over].iter().for_each(|name| cluster.lab.write(name, "text"));
    cluster.token = cluster.token_for("admin --user root");
    assert!(cluster.json("gc")["files"] == 1 && cluster.lab.path(notes).exists());
    let status = cluster.json("status s");
    assert!(
        [&status["report"], &status["runs"][0]["weights"]]
            .iter()
            .all(|address| path_in(address).exists())
    );
    cluster.json("export s --out out");
    assert_eq!(
        std::fs::read_dir(cluster.lab.path("out/predictions/unet-2d/seed-1/test")).unwrap().count(),
        2
    );
}

#[test]
fn a_gpu_study_waits_for_a_gpu() {
    let cluster = Cluster::start();
    let _worker = cluster.worker("a");
    cluster.submit("s", "steps = 5\ndevice = 'cuda'");
    cluster.run_when("s", "it waits", |run| run["reason"] == "no worker has the device cuda");
    cluster.lab.refuses("train s.toml --store local", &["no worker has the device cuda"]);
}

#[test]
fn a_share_is_taken_in_pieces_that_fit_or_else_named() {
    let cluster = Cluster::start();
    let write = |name, size| {
        cluster.write_study(name, "steps = 2");
        cluster.edit_study(
            name,
            "width = 4\nsize = [16, 16]\nbatch = 6",
            &format!("width = 8\nsize = [{size}, {size}]\nbatch = 24"),
        );
    };
    let _worker = cluster.spawn(&mut cluster.worker_command("a", " --memory-gb 0.25"), "a");
    write("fits", 192);
    let pieces = cluster.json("submit fits.toml --wait")["runs"][0].take();
    assert!(cluster.log("a").contains("24 samples do not fit in memory"));
    let whole = cluster.lab.json("train fits.toml --store local")["runs"][0].take();
    assert!(crate::support::largest_difference(&pieces, &whole) < 1e-5);
    assert!(
        pieces["peak_memory_mib"].as_u64() < Some(256)
            && whole["peak_memory_mib"].as_u64() > Some(256),
        "{} {}",
        pieces["peak_memory_mib"],
        whole["peak_memory_mib"]
    );

    write("large", 1024);
    cluster.refuses("submit large.toml --wait", &["out of memory in step 1", "sub-strokecase"]);
    write("small", 16);
    cluster.json("submit small.toml --wait");
}

#[test]
fn what_is_too_large_is_refused() {
    let cluster = Cluster::start();
    cluster.write_study("s", &format!("seeds = {:?}", Vec::from_iter(0..10_001)));
    cluster.refuses("submit s.toml", &["10001 runs", "10000"]);
    cluster.write_study("s", &"#".repeat(1 << 20));
    cluster.refuses("submit s.toml", &["at most 1048576"]);
    assert_eq!(cluster.json("status")["studies"], json!([]));
}
