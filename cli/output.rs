//! Results, on stdout.

use std::io::{ErrorKind, Write};

use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;
use willis_scoring::DatasetDice;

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

/// Dice figures, each row after its own cells, which `header` names.
pub fn dice_table<'a>(
    header: &[&str],
    rows: impl IntoIterator<Item = (Vec<String>, &'a DatasetDice)>,
) -> String {
    let mut empty_cases = 0;
    let row = |(mut cells, dice): (Vec<String>, &DatasetDice)| {
        empty_cases += dice.empty_cases;
        let slices = &dice.slices;
        let figures = [
            dice.aggregated_dice,
            slices.slice_dice_with_null,
            slices.slice_dice_without_null,
            dice.volume_dice,
            dice.lesion_f1,
        ];
        cells.push(dice.cases.to_string());
        cells.extend(
            figures.map(|figure| figure.map_or("undefined".into(), |dice| format!("{dice:.4}"))),
        );
        cells
    };
    let figures = [
        "cases",
        "aggregated\nDice",
        "slice Dice\nwith null",
        "slice Dice\nwithout null",
        "volume\nDice",
        "lesion\nF1",
    ];
    let table = table(&[header, &figures].concat(), header.len(), rows.into_iter().map(row));
    let mut legend =
        "Slices are axial. A null slice is empty in truth and prediction, and scores 1.".to_owned();
    if empty_cases > 0 {
        legend +=
            &format!("\nSo does a case that is empty in both; this table counts {empty_cases}.");
    }
    format!("{table}\n\n{legend}")
}

/// Like `224x224`.
pub fn sides(sides: &[impl ToString]) -> String {
    sides.iter().map(ToString::to_string).collect::<Vec<_>>().join("x")
}
