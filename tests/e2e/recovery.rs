//! Studies that are killed, interrupted or damaged, and run again.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use serde_json::Value;

use crate::support::{Lab, TINY, weights_file};

const STEPS: u64 = 600;
const CHECKPOINTS: &str = "store/studies/test/runs/model/seed-1/fold-0/checkpoints";

/// The weights and scores of the run that nothing disturbs.
static UNBROKEN: LazyLock<(Vec<u8>, Value)> = LazyLock::new(|| {
    let lab = lab(STEPS);
    let run = lab.train("store", 2);
    assert!(run["resumed_from"].is_null());
    (weights_file(&run), run["cases"].clone())
});

fn lab(checkpoint_every: u64) -> Lab {
    let lab = Lab::with_data("isles");
    lab.study(&format!(
        "name = 'model'\n{TINY}steps = {STEPS}\ncheckpoint_every = {checkpoint_every}"
    ));
    lab
}

/// The committed checkpoints' steps and files, oldest first.
fn checkpoints(lab: &Lab) -> Vec<(u64, PathBuf)> {
    let files = std::fs::read_dir(lab.path(CHECKPOINTS))
        .into_iter()
        .flatten()
        .map(|file| file.unwrap().path());
    let checkpoint = |path: PathBuf| {
        let step = path.to_str()?.strip_suffix(".json")?.rsplit('-').next()?.parse().ok()?;
        Some((step, path.with_extension("safetensors")))
    };
    let mut checkpoints: Vec<_> = files.filter_map(checkpoint).collect();
    checkpoints.sort();
    checkpoints
}

/// `willis train` with two workers, in a process group of their own as a shell would start them.
struct Training(Child);

impl Training {
    /// Returns once a checkpoint of at least this step is committed.
    fn until_checkpoint(lab: &Lab, step: u64) -> Self {
        let mut command = lab.command("train study.toml --store store --workers 2 --threads 1");
        let mut child =
            command.process_group(0).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let deadline = Instant::now() + Duration::from_secs(120);
        while checkpoints(lab).last().is_none_or(|newest| newest.0 < step) {
            assert!(
                child.try_wait().unwrap().is_none() && Instant::now() < deadline,
                "no checkpoint came"
            );
            std::thread::sleep(Duration::from_millis(2));
        }
        Self(child)
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id() as i32)
    }

    /// The exit code and stderr. Workers share that pipe, so this returns only if none is left.
    fn end(self) -> (Option<i32>, String) {
        let (sender, receiver) = std::sync::mpsc::channel();
        let group = self.pid();
        std::thread::spawn(move || sender.send(self.0.wait_with_output().unwrap()));
        let output = receiver.recv_timeout(Duration::from_secs(120)).unwrap_or_else(|_| {
            killpg(group, Signal::SIGKILL).unwrap();
            panic!("a process stayed behind");
        });
        (output.status.code(), String::from_utf8(output.stderr).unwrap())
    }
}

fn assert_resumes_from(lab: &Lab, step: u64) {
    assert!(0 < step && step < STEPS, "the run was not caught midway: {step}");
    let run = lab.train("store", 2);
    assert_eq!(run["resumed_from"], step);
    assert!(weights_file(&run) == UNBROKEN.0 && run["cases"] == UNBROKEN.1);
    assert_eq!(checkpoints(lab), []);
}

fn newest_step(lab: &Lab) -> u64 {
    checkpoints(lab).last().unwrap().0
}

#[test]
fn after_sigkill_of_everything_and_then_of_the_coordinator_alone() {
    let lab = lab(20);
    let training = Training::until_checkpoint(&lab, 20);
    killpg(training.pid(), Signal::SIGKILL).unwrap();
    training.end();
    let training = Training::until_checkpoint(&lab, newest_step(&lab) + 100);
    kill(training.pid(), Signal::SIGKILL).unwrap();
    training.end();
    assert!(checkpoints(&lab).len() <= 3, "old checkpoints pile up");
    assert_resumes_from(&lab, newest_step(&lab));
}

#[test]
fn a_damaged_checkpoint_falls_back_to_the_one_before() {
    let lab = lab(20);
    let training = Training::until_checkpoint(&lab, 60);
    killpg(training.pid(), Signal::SIGKILL).unwrap();
    training.end();
    let [.., (before, _), (_, newest)] = &checkpoints(&lab)[..] else {
        panic!("no fallback is kept")
    };
    lab.write(newest, &std::fs::read(newest).unwrap()[..1000]);
    assert_resumes_from(&lab, *before);
}

#[test]
fn a_stop_at_a_step_that_has_a_checkpoint_anyway_reports_it_as_saved() {
    let lab = lab(1);
    let training = Training::until_checkpoint(&lab, 3);
    kill(training.pid(), Signal::SIGTERM).unwrap();
    let (_, log) = training.end();
    assert!(log.contains(&format!("saved at step {}", newest_step(&lab))), "{log}");
}

#[test]
fn ctrl_c_and_sigterm_save_the_current_step() {
    type Send = fn(Pid) -> nix::Result<()>;
    let signals: [Send; 2] = [|pid| killpg(pid, Signal::SIGINT), |pid| kill(pid, Signal::SIGTERM)];
    for send in signals {
        let lab = lab(250);
        let training = Training::until_checkpoint(&lab, 250);
        // Long enough for a few steps.
        std::thread::sleep(Duration::from_millis(50));
        send(training.pid()).unwrap();
        let (code, log) = training.end();
        assert_eq!(code, Some(130), "{log}");
        assert!(log.contains(&format!("saved at step {}", newest_step(&lab))), "{log}");
        assert_resumes_from(&lab, newest_step(&lab));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_killed_or_hung_worker_is_replaced_and_changes_no_bit() {
    for (victim, signal) in [(0, Signal::SIGKILL), (1, Signal::SIGKILL), (0, Signal::SIGSTOP)] {
        let lab = lab(20);
        let training = Training::until_checkpoint(&lab, 20);
        let children =
            std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", training.pid()))
                .unwrap();
        kill(Pid::from_raw(children.split(' ').nth(victim).unwrap().parse().unwrap()), signal)
            .unwrap();
        let (code, log) = training.end();
        assert!(code == Some(0) && log.contains(&format!("worker-{victim} ended")), "{log}");
        let run = lab.train("store", 2);
        assert!(weights_file(&run) == UNBROKEN.0 && run["cases"] == UNBROKEN.1);
        assert_eq!(run["generations"].as_array().unwrap().len(), 2, "{log}");
    }
}

#[test]
fn a_workers_own_error_is_the_one_reported() {
    let lab = lab(20);
    let training = Training::until_checkpoint(&lab, 20);
    killpg(training.pid(), Signal::SIGKILL).unwrap();
    training.end();
    let files =
        std::fs::read_dir(lab.path("store/prepared")).unwrap().map(|file| file.unwrap().path());
    let damaged = files.filter(|file| file.extension().unwrap() == "safetensors").min().unwrap();
    lab.write(&damaged, "rot");
    let name = damaged.file_name().unwrap().to_str().unwrap();
    lab.refuses("train study.toml --store store --workers 2", &["worker-", name, "damaged"]);
}

#[test]
fn the_newer_of_two_coordinators_takes_the_study() {
    let lab = Lab::with_data("isles");
    lab.study(&format!("name = 'model'\n{TINY}steps = 100_000_000\ncheckpoint_every = 20"));
    let older = Training::until_checkpoint(&lab, 20);
    let newer = Training::until_checkpoint(&lab, 20);
    let (code, log) = older.end();
    killpg(newer.pid(), Signal::SIGINT).unwrap();
    assert_eq!(newer.end().0, Some(130));
    assert!(code == Some(1) && log.contains("taken over"), "{log}");
}

#[test]
fn a_resumed_run_remembers_its_best_weights() {
    // The rate grows until the decay wipes the weights, so that the last are not the best.
    let model = format!(
        "architecture = 'unet-3d'\nname = 'model'\nrecipe = 'cats'\nwidth = 4\nsize = [16, 16, 16]\nsteps = {STEPS}
         learning_rate = 1\nweight_decay = 8\nwarmup_steps = 3000\nvalidate_every = 10\ncheckpoint_every = 20"
    );
    let lab = Lab::with_data("isles");
    lab.study_with("data", "counts = [3, 2, 1]", &model);
    let unbroken = lab.train("unbroken", 2);
    let best = unbroken["weights_step"].as_u64().unwrap();
    assert!(best < STEPS - 200, "the best step is {best}");

    let training = Training::until_checkpoint(&lab, best + 10);
    killpg(training.pid(), Signal::SIGKILL).unwrap();
    training.end();
    let resumed = lab.train("store", 2);
    assert!(resumed["resumed_from"].as_u64() > Some(best));
    assert!(resumed["weights_step"] == best && weights_file(&resumed) == weights_file(&unbroken));
}
