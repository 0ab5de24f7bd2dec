//! `score`.

use willis_coordinator::{FolderScores, Scoring, score_folders};
use willis_scoring::{DatasetFigures, Metric, Spread};

use crate::arguments::Score;
use crate::output::{Output, table};

pub async fn score(arguments: Score, output: Output) -> anyhow::Result<()> {
    let Score { truth, prediction, only_predicted, connectivity, labels } = arguments;
    let scored =
        score_folders(&truth, &prediction, Scoring { only_predicted, connectivity, labels })
            .await?;
    scored.notes.iter().for_each(|note| tracing::info!("{note}"));
    if scored.unpredicted > 0 {
        tracing::info!("left out {} cases without a prediction", scored.unpredicted);
    }
    output.print(&scored, || describe(&scored))
}

fn describe(scored: &FolderScores) -> String {
    let figure = |figure: Option<f64>| figure.map_or("undefined".into(), |own| format!("{own:.4}"));
    let of_label = |(label, all): (&u16, &DatasetFigures)| {
        let pooled = [
            ("Aggregated Dice", all.aggregated_dice),
            ("Slice Dice with null", all.slices.slice_dice_with_null),
            ("Slice Dice without null", all.slices.slice_dice_without_null),
        ];
        let over_cases = |(metric, spread): (&Metric, &Spread)| {
            let counts =
                [spread.finite, spread.infinite, spread.undefined].map(|count| count.to_string());
            [metric.title().into(), figure(spread.mean), figure(spread.median)]
                .into_iter()
                .chain(counts)
                .collect()
        };
        let rows = pooled.into_iter().map(|(title, dice)| vec![title.into(), figure(dice)]);
        let header = [
            &format!("label {label}, {} cases", all.cases),
            "mean",
            "median",
            "finite",
            "infinite",
            "undefined",
        ];
        table(&header, 1, rows.chain(all.over_cases.iter().map(over_cases))) + "\n\n"
    };
    format!(
        "{}Slices are axial. A slice or case that is empty in both masks is null, and has Dice 1.\n\
         Means and medians are of the finite values. Lesions are {}-connected.",
        scored.scores.dataset.iter().map(of_label).collect::<String>(),
        u8::from(scored.connectivity)
    )
}
