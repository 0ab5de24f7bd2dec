//! Checking a study's pretrained weights before it starts, and loading them when a run does.

use anyhow::{Context, ensure};
use willis_models::Network;
use willis_store::{Digest, Roots};
use willis_study::{Model, Pretrained, Recipe, Study};

/// Compares each model's `init` file with its network, and records how it fits.
pub async fn match_pretrained(study: &mut Study) -> anyhow::Result<()> {
    let is_planned =
        |model: &Model| model.pretrained.is_some() && model.settings.recipe == Recipe::Nnunet;
    if study.models.iter().any(is_planned) {
        // Its network follows from the scans.
        study.preview().await?;
    }
    for model in &mut study.models {
        let Some(pretrained) = &mut model.pretrained else { continue };
        let context = format!("init of model {}, {}", model.name, pretrained.file);
        let file =
            study.roots.read_file(&pretrained.file).await.with_context(|| context.clone())?;
        let network = Network::new(model.settings.network(study.dataset.labelling.outputs().len()));
        let mut values = vec![0.0; network.parameters().value_count()];
        pretrained.matched =
            network.load_pretrained(&file, pretrained.part, &mut values).context(context)?;
        pretrained.digest = Some(Digest::of(&file));
    }
    Ok(())
}

/// Overwrites a run's initial values with those of the file that was matched.
pub async fn load_pretrained(
    network: &Network,
    pretrained: &Pretrained,
    roots: &Roots,
    values: &mut [f32],
) -> anyhow::Result<()> {
    let file = roots.read_file(&pretrained.file).await?;
    ensure!(
        Some(Digest::of(&file)) == pretrained.digest,
        "{} has changed since the study began",
        pretrained.file
    );
    network.load_pretrained(&file, pretrained.part, values).map(drop)
}
