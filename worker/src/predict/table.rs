//! `lesions.csv`: a row for each label of each mask, and for each input that has none.

use willis_dataset::Problems;
use willis_report::Sheet;

use super::Predicted;

pub fn csv<'a>(cases: impl Iterator<Item = &'a Predicted>, problems: &Problems) -> Vec<u8> {
    let mut sheet =
        Sheet::new(["case", "label", "name", "lesions", "volume_ml", "input", "warnings", "error"]);
    for Predicted { case, input, labels, warnings, .. } in cases {
        for own in labels {
            let (label, lesions, volume) =
                (own.label.to_string(), own.lesions.to_string(), format!("{:.4}", own.volume_ml));
            sheet.push([
                case,
                &label,
                &own.name,
                &lesions,
                &volume,
                input,
                &warnings.join(". "),
                "",
            ]);
        }
    }
    problems
        .0
        .iter()
        .for_each(|problem| sheet.push(["", "", "", "", "", &problem.file, "", &problem.message]));
    sheet.finish()
}
