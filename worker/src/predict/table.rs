//! `lesions.csv`: a row for each label of each mask, and for each input that has none.

use willis_dataset::Problems;

use super::Predicted;

const HEADER: [&str; 8] =
    ["case", "label", "name", "lesions", "volume_ml", "input", "warnings", "error"];

/// A spreadsheet would take a name that starts like a formula for one.
fn as_text(cell: &str) -> String {
    let guard = if cell.starts_with(['=', '+', '-', '@', '\t', '\r']) { "'" } else { "" };
    format!("{guard}{cell}")
}

pub fn csv<'a>(
    cases: impl Iterator<Item = &'a Predicted>,
    problems: &Problems,
) -> anyhow::Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let mut write = |row: [&str; 8]| writer.write_record(row.map(as_text));
    write(HEADER)?;
    for Predicted { case, input, labels, warnings, .. } in cases {
        for own in labels {
            let (label, lesions, volume) =
                (own.label.to_string(), own.lesions.to_string(), format!("{:.4}", own.volume_ml));
            write([case, &label, &own.name, &lesions, &volume, input, &warnings.join(". "), ""])?;
        }
    }
    problems
        .0
        .iter()
        .try_for_each(|problem| write(["", "", "", "", "", &problem.file, "", &problem.message]))?;
    Ok(writer.into_inner()?)
}
