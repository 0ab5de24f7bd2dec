//! A coordinator and its workers, each a process that ends with the test.

use std::fs::File;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::support::Lab;

pub const SECRET: &str = "a secret that only the tests know";
/// Only a test that fails waits this long.
const PATIENCE: Duration = Duration::from_secs(90);
/// More steps than any test has time for.
pub const ENDLESS: &str = "steps = 100_000_000";

pub struct Process(pub Child);

impl Process {
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.0.id() as i32), signal).unwrap();
    }

    pub fn has_ended(&mut self) -> bool {
        self.0.try_wait().unwrap().is_some()
    }

    pub fn end(mut self) -> ExitStatus {
        eventually("a process ends", || self.0.try_wait().unwrap())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "never: {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

pub struct Cluster {
    pub coordinator: Option<Process>,
    pub lab: Lab,
    /// Of the coordinator, but for `--listen`.
    pub flags: String,
    /// Its port is known once it has started.
    pub listen: String,
    pub url: String,
    /// For the coordinator and the workers.
    pub environment: Vec<(&'static str, String)>,
    /// That of the submitter `ada`, unless a test changes it.
    pub token: String,
    pub worker_token: String,
}

impl Cluster {
    /// On loopback, with six phantoms in `data` and no worker.
    pub fn start() -> Self {
        let mut cluster = Self::plan(Lab::with_data("isles"));
        cluster.restart();
        cluster
    }

    /// Without a coordinator yet.
    pub fn plan(lab: Lab) -> Self {
        let (flags, listen) = ("--store store --data-root data".into(), "127.0.0.1:0".into());
        let (coordinator, url, environment, token, worker_token) = Default::default();
        let mut cluster =
            Self { coordinator, lab, flags, listen, url, environment, token, worker_token };
        (cluster.token, cluster.worker_token) =
            (cluster.token_for("submitter --user ada"), cluster.token_for("worker --user lab"));
        cluster
    }

    /// `flags` start with the role.
    pub fn token_for(&self, flags: &str) -> String {
        let output = self
            .lab
            .command(&format!("token create --role {flags}"))
            .env("WILLIS_SECRET", SECRET)
            .output();
        String::from_utf8(output.unwrap().stdout).unwrap().trim().into()
    }

    /// Starts a coordinator without waiting for it.
    pub fn spawn_coordinator(&self, listen: &str, log: &str) -> Process {
        let mut command =
            self.lab.command(&format!("coordinator {} --listen {listen}", self.flags));
        self.spawn(command.env("WILLIS_SECRET", SECRET), log)
    }

    /// Kills any coordinator, and returns once another listens at its address.
    pub fn restart(&mut self) {
        self.coordinator = None;
        let earlier = self.log("coordinator").len();
        self.coordinator = Some(self.spawn_coordinator(&self.listen, "coordinator"));
        self.url = eventually("the coordinator listens", || {
            Some(
                self.log("coordinator")[earlier..]
                    .split_once("listening on ")?
                    .1
                    .split_once(',')?
                    .0
                    .into(),
            )
        });
        self.listen = self.url.split_once("//").unwrap().1.into();
    }

    pub fn worker(&self, name: &str) -> Process {
        self.spawn(&mut self.worker_command(name, ""), name)
    }

    /// `flags` start with a space.
    pub fn worker_command(&self, name: &str, flags: &str) -> Command {
        let mut command = self.command(&format!("worker --name {name} --threads 1{flags}"));
        command.env("WILLIS_TOKEN", &self.worker_token);
        command
    }

    pub fn spawn(&self, command: &mut Command, log: &str) -> Process {
        let log =
            File::options().create(true).append(true).open(self.lab.path(format!("{log}.log")));
        Process(
            command
                .envs(self.environment.clone())
                .stdin(Stdio::null())
                .stderr(log.unwrap())
                .spawn()
                .unwrap(),
        )
    }

    pub fn log(&self, name: &str) -> String {
        std::fs::read_to_string(self.lab.path(format!("{name}.log"))).unwrap_or_default()
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.lab.command(arguments);
        command.env("WILLIS_COORDINATOR", &self.url).env("WILLIS_TOKEN", &self.token);
        command
    }

    pub fn text(&self, arguments: &str) -> String {
        let Output { status, stdout, stderr } = self.command(arguments).output().unwrap();
        assert!(status.success(), "{arguments}: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{arguments} --json"))).unwrap()
    }

    pub fn refuses(&self, arguments: &str, words: &[&str]) {
        crate::support::assert_refused(&mut self.command(arguments), words);
    }

    /// Writes `NAME.toml`: fold 0 of three, for a tiny U-Net with these keys in `[train]`.
    pub fn write_study(&self, name: &str, keys: &str) {
        let model =
            "architecture = 'unet-2d'\nrecipe = 'slices'\nwidth = 4\nsize = [16, 16]\nbatch = 6";
        let text = format!(
            "name = '{name}'\ndata.path = 'data'\nsplit = {{ folds = 3, run = [0] }}\n[train]\n{keys}\n[[model]]\n{model}\n"
        );
        self.lab.write(format!("{name}.toml"), text);
    }

    pub fn edit_study(&self, name: &str, from: &str, to: &str) {
        let text = std::fs::read_to_string(self.lab.path(format!("{name}.toml"))).unwrap();
        assert!(text.contains(from));
        self.lab.write(format!("{name}.toml"), text.replace(from, to));
    }

    pub fn submit(&self, name: &str, keys: &str) -> Value {
        self.write_study(name, keys);
        self.json(&format!("submit {name}.toml"))
    }

    /// The study's first run, once that passes a test.
    pub fn run_when(&self, study: &str, what: &str, test: impl Fn(&Value) -> bool) -> Value {
        eventually(what, || {
            Some(self.json(&format!("status {study}"))["runs"][0].take()).filter(&test)
        })
    }

    /// Once these workers have taken a step of it that is later than `after`.
    pub fn stepping(&self, study: &str, workers: &[&str], after: u64) -> Value {
        self.run_when(study, &format!("{workers:?} step"), |run| {
            let mut names: Vec<_> =
                run["workers"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
            names.sort_unstable();
            names == workers
                && run["state"] == "training"
                && run["reason"] == ""
                && step(run) > after
        })
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let files =
                std::fs::read_dir(self.lab.path("")).unwrap().map(|file| file.unwrap().path());
            for log in files.filter(|file| file.extension().is_some_and(|own| own == "log")) {
                let text = std::fs::read_to_string(&log).unwrap();
                let last = &text[text.ceil_char_boundary(text.len().saturating_sub(8000))..];
                eprintln!("== {}\n{last}", log.display());
            }
        }
    }
}

pub fn step(run: &Value) -> u64 {
    run["step"].as_u64().unwrap()
}
