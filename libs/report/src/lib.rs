//! A study's report. Pure functions: this crate does no I/O.
//!
//! [`Findings`] are what a study measured, a [`Comparison`] is what they show, and
//! [`Comparison::files`] sets that out as HTML, LaTeX, CSV and JSON.

mod breakdown;
mod comparison;
mod findings;
mod history;
mod html;
mod latex;
mod overlays;
mod picture;
mod plots;
mod prose;
mod sheets;
mod standings;
mod tables;

pub use self::comparison::Comparison;
pub use self::findings::{Evaluation, Findings, Role, Row, Run, ScoredCase, TrainedModel, Trial};
pub use self::history::{History, Point, Stretch, TakenStep};
pub use self::html::STYLE;
pub use self::overlays::{OVERLAYS_TITLE, overlays};
pub use self::picture::{Picture, Stack, Volume};
pub use self::plots::{Curve, curves, series_class};
pub use self::sheets::Sheet;
pub use self::standings::Standings;
pub use self::tables::Table;

/// The name of the page among [`Comparison::files`].
pub const PAGE: &str = "report.html";

impl Comparison<'_> {
    /// Each file's name and contents.
    pub fn files(&self) -> Vec<(&'static str, Vec<u8>)> {
        vec![
            (PAGE, html::page(self).into()),
            ("report.json", serde_json::to_vec_pretty(self).expect("it has only text for keys")),
            ("tables.tex", latex::tables(self).into()),
            ("summary.csv", sheets::summary(self)),
            ("comparisons.csv", sheets::comparisons(self)),
            ("cases.csv", sheets::cases(self.findings)),
        ]
    }
}
