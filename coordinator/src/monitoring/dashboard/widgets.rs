//! The parts that several pages have.

use std::time::{Duration, SystemTime};

use maud::{Html, html};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use willis_proto::{RunStatus, StudyStatus};
use willis_report::{Curve, Point, series_class};

use super::Visit;
use super::archive::Opened;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// What every view of a study starts with.
#[derive(Serialize)]
pub struct Head {
    /// Without its runs.
    #[serde(flatten)]
    pub status: StudyStatus,
    #[serde(skip)]
    may_cancel: bool,
    #[serde(skip)]
    may_resume: bool,
}

impl Head {
    pub fn new(visit: &Visit, opened: &Opened) -> Self {
        let (status, [cancel, resume]) = (&opened.status, opened.revision.allows(&visit.caller));
        let is_halted = matches!(&*status.state, "failed" | "cancelled") || status.failed_runs > 0;
        Self {
            status: StudyStatus { runs: Vec::new(), ..status.clone() },
            may_cancel: cancel && !status.has_ended(),
            may_resume: resume && is_halted,
        }
    }

    /// `title` is that of a page below the study's own.
    pub fn draw(&self, title: Option<&str>) -> Html {
        let StudyStatus { study, state, reason, owner, .. } = &self.status;
        let action = |name| path(&["actions", study, name]);
        html! {
            .heading {
                h1 { @if let Some(title) = title { a href=(link(&["studies", study])) { (study) } " / " (title) } @else { (study) } }
                @if self.may_cancel {
                    button #cancel data-action=(action("cancel")) data-question={ "Save and stop all runs of " (study) "?" } { "Cancel the study" }
                }
                @if self.may_resume { button #resume data-action=(action("resume")) { "Resume the study" } }
            }
            p.quiet #study-state {
                (badge(state)) " " (owner) " · " (runs_done(&self.status)) " · " (format!("{:.2}", self.status.device_hours)) " device-hours"
                @if let Some(left) = self.status.seconds_left { " · about " (duration(left)) " left" }
            }
            @if !reason.is_empty() { p.reason.failed[state == "failed"] { (reason) } }
        }
    }
}

/// Relative, so that a proxy can serve the dashboard below any path.
pub fn path(parts: &[&str]) -> String {
    Vec::from_iter(parts.iter().map(|part| utf8_percent_encode(part, ESCAPED).to_string()))
        .join("/")
}

/// To another page.
pub fn link(parts: &[&str]) -> String {
    format!("#/{}", path(parts))
}

pub fn run_link(study: &str, run: &RunStatus) -> String {
    link(&["studies", study, "runs", &run.model, &run.fold.to_string(), &run.seed.to_string()])
}

pub fn badge(state: &str) -> Html {
    html! { b.state data-state=(state) { (state) } }
}

pub fn runs_done(study: &StudyStatus) -> String {
    let failed = (study.failed_runs > 0).then(|| format!(", {} failed", study.failed_runs));
    format!(
        "{} of {} runs finished{}",
        study.finished_runs,
        study.total_runs,
        failed.unwrap_or_default()
    )
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..100.0 => format!("{seconds:.0} s"),
        ..6000.0 => format!("{:.0} min", seconds / 60.0),
        ..172_800.0 => format!("{:.1} h", seconds / 3600.0),
        _ => format!("{:.1} days", seconds / 86_400.0),
    }
}

/// Of seconds since 1970. The script turns it into local time.
pub fn moment(seconds: f64) -> Html {
    // The formatter ends with the year 9999.
    let since = Duration::try_from_secs_f64(seconds.min(1e11)).unwrap_or_default();
    let text = humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + since).to_string();
    html! { time datetime=(text) { (text) } }
}

/// The first `text_columns` of a table hold no numbers. A wide one can be scrolled by keyboard.
pub fn table(name: &str, header: &[&str], text_columns: usize, rows: Html) -> Html {
    html! {
        .scroll tabindex="0" role="region" aria-label=(name) {
            table {
                thead { tr { @for (column, title) in header.iter().enumerate() { th.text[column < text_columns] scope="col" { (title) } } } }
                tbody { (rows) }
            }
        }
    }
}

pub fn curve(
    title: String,
    series: usize,
    points: &[Point],
    of: impl Fn(&Point) -> Option<f64>,
) -> Curve {
    let points = points.iter().filter_map(|point| Some([point.step as f64, of(point)?]));
    Curve { title, series, points: points.collect() }
}

/// Or a note in its place, if none of the curves has a point.
pub fn plot(caption: &str, mut curves: Vec<Curve>) -> Html {
    curves.retain(|own| !own.points.is_empty());
    if curves.is_empty() {
        return html! { figure.plot { figcaption { (caption) } p.empty { "Nothing has been measured." } } };
    }
    willis_report::curves(caption, &curves)
}

pub fn legend(series: &[&str]) -> Html {
    html! { p.legend { @for (index, name) in series.iter().enumerate() { span class=(series_class(index)) { (name) } } } }
}

/// In the order in which they first come.
pub fn distinct<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut found = Vec::new();
    for item in items {
        if !found.contains(&item) {
            found.push(item);
        }
    }
    found
}
