//! Results, on stdout.

use std::io::{ErrorKind, Write};

use comfy_table::{CellAlignment, Table, presets};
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
