//! Choosing post-processing from predictions whose truth is known.

use willis_imaging::{Cleaning, Keep, Label, SparseMask};

use crate::{Counts, Lesions, Pair, Rules};

/// The mildest first, so that it wins a tie.
const CANDIDATES: [Keep; 6] = [
    Keep::AtLeastMl(0.01),
    Keep::AtLeastMl(0.03),
    Keep::AtLeastMl(0.1),
    Keep::AtLeastMl(0.3),
    Keep::AtLeastMl(1.0),
    Keep::Largest,
];

/// The steps to apply, in order: at most one for all labels together, and then one for each.
///
/// A step must raise the mean Dice, and lower neither the Dice nor the lesion F1 of any label. Dice
/// alone would trade a patient's small infarcts for a few false voxels.
pub fn choose_post_processing(cases: &[&Pair], rules: &Rules) -> Vec<Cleaning> {
    let mut all: Vec<u16> = rules.labels.iter().flat_map(Label::covers).copied().collect();
    all.sort_unstable();
    all.dedup();
    let each = rules.labels.iter().map(|label| label.covers().to_vec()).filter(|own| *own != all);

    let mut predictions: Vec<_> = cases.iter().map(|case| case.prediction.clone()).collect();
    let mut steps = Vec::new();
    for values in [all.clone()].into_iter().chain(each) {
        let is_affected =
            |label: &&Label| label.covers().iter().any(|value| values.contains(value));
        let totals = |predictions: &[SparseMask]| -> Vec<_> {
            let labels = rules.labels.iter().filter(is_affected);
            labels.map(|label| dice_and_f1(label, cases, predictions, rules)).collect()
        };
        let dice = |totals: &[[f64; 2]]| totals.iter().map(|label| label[0]).sum::<f64>();
        let before = totals(&predictions);
        let (mut best_dice, mut best) = (dice(&before), None);
        for keep in CANDIDATES {
            let (step, mut cleaned) =
                (Cleaning { values: values.clone(), keep }, predictions.clone());
            cleaned.iter_mut().for_each(|mask| step.apply(mask));
            let after = totals(&cleaned);
            let harms = after.as_flattened().iter().zip(before.as_flattened()).any(|(a, b)| a < b);
            if !harms && dice(&after) > best_dice {
                (best_dice, best) = (dice(&after), Some((step, cleaned)));
            }
        }
        if let Some((step, cleaned)) = best {
            steps.push(step);
            predictions = cleaned;
        }
    }
    steps
}

/// Each summed over the cases.
fn dice_and_f1(
    label: &Label,
    cases: &[&Pair],
    predictions: &[SparseMask],
    rules: &Rules,
) -> [f64; 2] {
    cases.iter().zip(predictions).fold([0.0; 2], |[dice, f1], (case, prediction)| {
        let regions = rules.regions(label, &case.truth, prediction);
        [
            dice + Counts::of(&regions).dice().unwrap_or(1.0),
            f1 + Lesions::count(&regions, rules.connectivity).lesion_f1,
        ]
    })
}

#[cfg(test)]
mod tests {
    use willis_imaging::{Connectivity, Grid, Labelling};

    use super::*;

    /// On one row of voxels of 0.02 mL.
    fn choose(truth: &str, prediction: &str) -> Vec<(Vec<u16>, Keep)> {
        let affine = [[20., 0., 0., 0.], [0., 1., 0., 0.], [0., 0., 1., 0.]];
        let grid = Grid::new([truth.len(), 1, 1], affine).unwrap();
        let [truth, prediction] = [truth, prediction].map(|row| {
            let voxels: Vec<_> = row.chars().map(|c| c.to_digit(10).unwrap_or(0) as u16).collect();
            SparseMask::new(&grid, &voxels)
        });
        let labels = Labelling::numbered(&["a", "b"]).labels;
        let rules = Rules { labels, ignore: None, connectivity: Connectivity::Corners };
        let steps = choose_post_processing(&[&Pair { truth, prediction }], &rules);
        steps.into_iter().map(|step| (step.values, step.keep)).collect()
    }

    #[test]
    fn specks_go_by_the_mildest_rule_that_removes_them() {
        assert_eq!(choose("111111..11..", "111111..11.1"), [(vec![1, 2], Keep::AtLeastMl(0.03))]);
        assert_eq!(choose("1111..222222.", "1111..222222."), []);
    }

    #[test]
    fn a_rise_in_dice_never_buys_the_loss_of_small_lesions() {
        // The largest component alone has Dice 0.86 against 0.8, but lesion F1 0.5 against 0.86.
        assert_eq!(choose("111111.1.1.....", "111111.1.1.1111"), []);
    }

    #[test]
    fn a_label_can_have_a_step_of_its_own() {
        let (truth, prediction) = ("1.1.222222.....", "1.1.222222.2222");
        assert_eq!(choose(truth, prediction), [(vec![2], Keep::AtLeastMl(0.1))]);
        let (truth, prediction) = (
            format!("{}.{}", "2".repeat(60), ".".repeat(55)),
            format!("{}.{}", "2".repeat(60), "2".repeat(55)),
        );
        assert_eq!(choose(&truth, &prediction), [(vec![1, 2], Keep::Largest)]);
    }
}
