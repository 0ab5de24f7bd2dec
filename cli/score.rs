//! `score`.

use willis_coordinator::{Unpredicted, score_folders};

use crate::arguments::Score;
use crate::output::{Output, dice_table};

pub async fn score(arguments: Score, output: Output) -> anyhow::Result<()> {
    let unpredicted =
        if arguments.only_predicted { Unpredicted::Skip } else { Unpredicted::Refuse };
    let scored = score_folders(&arguments.truth, &arguments.prediction, unpredicted).await?;
    scored.notes.iter().for_each(|note| tracing::info!("{note}"));
    if scored.unpredicted > 0 {
        tracing::info!("left out {} cases without a prediction", scored.unpredicted);
    }
    output.print(&scored, || {
        dice_table(
            &["label"],
            scored.scores.dataset.iter().map(|(label, dice)| (vec![label.to_string()], dice)),
        )
    })
}
