//! Progress and logs, on stderr: bars on a terminal, and a line now and then in a log file.

use std::collections::HashMap;
use std::io::{IsTerminal, Write};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, MultiProgress, ProgressBar, ProgressStyle};
use tracing_subscriber::EnvFilter;
use willis_coordinator::{Observer, Progress};
use willis_study::RunId;

/// Between a run's lines when there is no terminal.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// The weight of the newest step in the loss that is shown.
const LOSS_SMOOTHING: f64 = 0.1;

/// The owner of stderr. Log lines go through it, so that they appear above the bars.
#[derive(Clone)]
pub struct Display(MultiProgress);

impl Display {
    /// Also starts logging, as detailed as `WILLIS_LOG` asks.
    pub fn start() -> Self {
        let display = Self(MultiProgress::new());
        let writer = display.clone();
        tracing_subscriber::fmt()
            .with_env_filter(
                EnvFilter::try_from_env("WILLIS_LOG").unwrap_or_else(|_| "warn,willis=info".into()),
            )
            .with_writer(move || writer.clone())
            .with_ansi(std::io::stderr().is_terminal())
            .with_target(false)
            .without_time()
            // Ctrl-C also ends a `tee` that reads the log, and reporting that would panic mid-save.
            .log_internal_errors(false)
            .init();
        display
    }

    pub fn observer(self) -> Observer {
        let bars = Mutex::new(Bars { all: self.0, cases: None, runs: HashMap::new() });
        Arc::new(move |progress| bars.lock().expect("drawing does not panic").show(progress))
    }

    /// Shows how many cases of a total have been through a stage.
    pub fn counter(self, stage: &'static str) -> impl Fn(usize, usize) {
        let observer = self.observer();
        move |done, total| observer(Progress::Dealt { stage, done, total })
    }
}

impl Write for Display {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        self.0.suspend(|| std::io::stderr().write(line))
    }

    fn flush(&mut self) -> std::io::Result<()> {
        std::io::stderr().flush()
    }
}

struct Bars {
    all: MultiProgress,
    cases: Option<ProgressBar>,
    runs: HashMap<RunId, RunBar>,
}

struct RunBar {
    bar: ProgressBar,
    batch: usize,
    loss: Option<f64>,
    logged: Instant,
}

impl Bars {
    fn show(&mut self, progress: Progress) {
        match progress {
            Progress::Dealt { stage, done, total } => {
                let bar = self.cases.take().unwrap_or_else(|| {
                    add_bar(&self.all, &format!("{stage} cases"), 0, total as u64)
                });
                bar.set_position(done as u64);
                match done == total {
                    true => bar.finish_and_clear(),
                    false => self.cases = Some(bar),
                }
            }
            Progress::Started { run, step, steps, batch } => {
                match step {
                    0 => tracing::info!("{run}: starting {steps} steps"),
                    _ => tracing::info!("{run}: resuming after step {step} of {steps}"),
                }
                let bar = add_bar(&self.all, &run.to_string(), step, steps);
                self.runs
                    .insert(run.clone(), RunBar { bar, batch, loss: None, logged: Instant::now() });
            }
            Progress::Stepped { run, step, loss } => {
                if let Some(bar) = self.runs.get_mut(run) {
                    bar.step(step, loss);
                }
            }
            Progress::Scored { run, done, total } => {
                if let Some(RunBar { bar, .. }) = self.runs.get(run) {
                    bar.set_message(format!("scored {done} of {total} cases"));
                }
            }
            Progress::Ended { run } => {
                if let Some(RunBar { bar, .. }) = self.runs.remove(run) {
                    bar.finish_and_clear();
                    self.all.remove(&bar);
                }
            }
        }
    }
}

impl RunBar {
    fn step(&mut self, step: u64, loss: f64) {
        let loss = self.loss.map_or(loss, |shown| shown + LOSS_SMOOTHING * (loss - shown));
        self.loss = Some(loss);
        let bar = &self.bar;
        bar.set_position(step);
        let (speed, left) = (bar.per_sec() * self.batch as f64, HumanDuration(bar.eta()));
        bar.set_message(format!("loss {loss:.4}, {speed:.1} samples/s, {left:#} left"));
        let steps = bar.length().unwrap_or(step);
        if step == steps || (bar.is_hidden() && self.logged.elapsed() >= LOG_INTERVAL) {
            tracing::info!("{}: step {step} of {steps}, {}", bar.prefix(), bar.message());
            self.logged = Instant::now();
        }
    }
}

fn add_bar(all: &MultiProgress, name: &str, position: u64, length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len} {msg}")
        .expect("a valid template");
    let bar = all.add(
        ProgressBar::new(length)
            .with_style(style)
            .with_prefix(name.to_owned())
            .with_position(position),
    );
    // Steps that were taken before a resume must not count towards the speed.
    bar.tick();
    bar.reset_eta();
    bar
}
