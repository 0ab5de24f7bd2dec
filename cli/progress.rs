//! Progress, on stderr: bars on a terminal, and a line now and then in a log file.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::Write;
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use willis_proto::{RunStatus, StudyStatus};

use crate::output::{duration, printable};

/// Between lines when there is no terminal.
const LOG_INTERVAL: Duration = Duration::from_secs(30);
const MOST_BARS: usize = 20;

/// The owner of stderr. Log lines go through it, so that they appear above the bars.
#[derive(Clone, Default)]
pub struct Display(MultiProgress);

impl Display {
    /// Shows each status of a study that it is given, until it is dropped.
    pub fn observer(&self) -> impl Fn(&StudyStatus) + use<> {
        let bars = RefCell::new(Bars {
            all: self.0.clone(),
            shown: HashMap::new(),
            logged: Instant::now(),
        });
        move |status| bars.borrow_mut().show(status)
    }

    /// Shows how many cases of a total have been through a stage.
    pub fn counter(self, stage: &'static str) -> impl Fn(usize, usize) {
        let bar = add_bar(&self.0, &format!("{stage} cases"), RUN_STYLE);
        move |done, total| {
            bar.set_length(total as u64);
            bar.set_position(done as u64);
        }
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

const STUDY_STYLE: &str = "{prefix}: {wide_msg}";
const RUN_STYLE: &str = "{prefix} {wide_bar} {pos}/{len} {msg}";

struct Bars {
    all: MultiProgress,
    /// By their prefix.
    shown: HashMap<String, ProgressBar>,
    logged: Instant,
}

impl Bars {
    fn show(&mut self, status: &StudyStatus) {
        let mut earlier = std::mem::take(&mut self.shown);
        let mut bar = |name: String, style| {
            let bar = earlier.remove(&name).unwrap_or_else(|| add_bar(&self.all, &name, style));
            self.shown.entry(name).or_insert(bar).clone()
        };
        let summary = summarise(status);
        bar(status.study.clone(), STUDY_STYLE).set_message(summary.clone());
        let is_due = self.all.is_hidden() && self.logged.elapsed() >= LOG_INTERVAL;
        if is_due {
            tracing::info!("{}: {summary}", status.study);
            self.logged = Instant::now();
        }
        for run in status.runs.iter().filter(|run| !run.workers.is_empty()).take(MOST_BARS) {
            let bar = bar(run.name(), RUN_STYLE);
            bar.set_length(run.steps);
            bar.set_position(run.step);
            bar.set_message(describe(run));
            if is_due {
                tracing::info!(
                    "{}: step {} of {}, {}",
                    run.name(),
                    run.step,
                    run.steps,
                    bar.message()
                );
            }
        }
        earlier.values().for_each(|bar| self.all.remove(bar));
    }
}

pub fn summarise(status: &StudyStatus) -> String {
    let StudyStatus { state, reason, finished_runs, failed_runs, total_runs, seconds_left, .. } =
        status;
    let mut text = format!("{state}, {finished_runs} of {total_runs} runs finished");
    text.extend((*failed_runs > 0).then(|| format!(", {failed_runs} failed")));
    text.extend(seconds_left.map(|left| format!(", about {} left", duration(left))));
    text.extend((!reason.is_empty()).then(|| format!("; {}", printable(reason))));
    text
}

fn describe(run: &RunStatus) -> String {
    let parts = [
        (run.state != "training").then(|| run.state.clone()),
        (!run.reason.is_empty()).then(|| printable(&run.reason)),
        run.loss.map(|loss| format!("loss {loss:.4}")),
        run.samples_per_s.map(|speed| format!("{speed:.1} samples/s")),
        run.seconds_left.map(|left| format!("{} left", duration(left))),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

fn add_bar(all: &MultiProgress, name: &str, style: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(style).expect("a valid template");
    all.add(
        ProgressBar::new(1)
            .with_style(style)
            .with_prefix(name.to_owned())
            .with_finish(ProgressFinish::AndClear),
    )
}
