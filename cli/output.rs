//! Results, on stdout.

use std::io::{ErrorKind, Write};
use std::time::Duration;

use comfy_table::{CellAlignment, Table, presets};
use indicatif::HumanDuration;
use serde::Serialize;

/// The form that results take.
#[derive(Clone, Copy)]
pub enum Output {
    Text,
    Json,
}

impl Output {
    pub fn print(self, json: &impl Serialize, text: impl FnOnce() -> String) -> anyhow::Result<()> {
        let result = match self {
            Self::Text => text(),
            Self::Json => serde_json::to_string_pretty(json)?,
        };
        match writeln!(std::io::stdout(), "{result}") {
            // The reader, such as `head`, has seen enough.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            outcome => Ok(outcome?),
        }
    }
}

/// A table whose first `text_columns` columns are aligned left, and the rest right.
pub fn table(
    header: &[&str],
    text_columns: usize,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if index >= text_columns {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// Like `224x224`.
pub fn sides(sides: &[impl ToString]) -> String {
    sides.iter().map(ToString::to_string).collect::<Vec<_>>().join("x")
}

/// Like `3 hours`.
pub fn duration(seconds: f64) -> String {
    HumanDuration(Duration::try_from_secs_f64(seconds.min(1e10)).unwrap_or_default()).to_string()
}

/// Others' text, without the codes by which it could command a terminal.
pub fn printable(text: &str) -> String {
    text.replace(|own: char| own.is_control() && own != '\n', "\u{fffd}")
}
