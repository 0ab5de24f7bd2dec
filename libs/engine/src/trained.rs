//! Finding, reading and exporting a trained model.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use willis_dataset::is_hidden;
use willis_models::Network;
use willis_store::{Digest, Folder, folder_and_name};
use willis_study::{Bundle, Member};

use crate::{Compute, Predictor, imported};

/// A bundle with its weights in memory.
pub struct Trained {
    /// Its manifest.
    pub bundle: Bundle,
    pub(crate) network: Arc<Network>,
    /// Of each member.
    pub(crate) values: Vec<Vec<f32>>,
}

impl Trained {
    /// Reads a bundle, the folds of a model in a store, or an nnU-Net results folder; or the only
    /// such thing below a folder. With `folds`, those alone are taken.
    pub async fn open(address: &str, folds: &[usize]) -> anyhow::Result<Self> {
        if address.ends_with(".json") && !address.ends_with(imported::PLANS) {
            let (folder, name) = folder_and_name(address)?;
            return Self::read(&folder, name, folds).await;
        }
        let mut folder = Folder::open(address)?;
        let mut names = folder.list("").await?;
        if !names.iter().any(|name| is_model_file(name)) {
            folder = Folder::open(&only_model_below(&folder, &names)?)?;
            names = folder.list("").await?;
        }
        let newest = names.iter().filter_map(|name| Bundle::ensemble_size(name)).max();
        let finished = names
            .iter()
            .filter(|name| name.starts_with("fold-") && name.ends_with("/result.json"))
            .count();
        if let Some(combined) = newest.filter(|&combined| combined < finished) {
            bail!(
                "{finished} folds of {folder} are finished, but only {combined} are combined; let `willis train` end"
            );
        }
        match newest.map(Bundle::ensemble_name) {
            _ if names.iter().any(|name| name == Bundle::MANIFEST) => {
                Self::read(&folder, Bundle::MANIFEST, folds).await
            }
            Some(manifest) => Self::read(&folder, &manifest, folds).await,
            None => imported::read(&folder, &names, folds).await,
        }
    }

    async fn read(folder: &Folder, manifest: &str, folds: &[usize]) -> anyhow::Result<Self> {
        let bundle = folder.manifest(manifest).await?;
        let mut bundle: Bundle =
            bundle.with_context(|| format!("{} does not exist", folder.address(manifest)))?;
        let available: Vec<_> = bundle.members.iter().map(|member| member.fold).collect();
        let chosen = choose_folds(&available, folds)?;
        bundle.members.retain(|member| chosen.contains(&member.fold));
        let (network, mut values) =
            (Arc::new(Network::new(bundle.pipeline.network.clone())), Vec::new());
        for Member { weights, .. } in &bundle.members {
            let (file, parameters) = (folder.get_object(weights).await?, network.parameters());
            values.push(
                parameters
                    .decode(&file, "", parameters.value_count())
                    .with_context(|| folder.address(&weights.name))?,
            );
        }
        Ok(Self { bundle, network, values })
    }

    /// The same for every copy or export of a model, and different for any that predicts otherwise.
    pub fn digest(&self) -> Digest {
        let weights: Vec<_> =
            self.values.iter().map(|values| Digest::of(bytemuck::cast_slice(values))).collect();
        Digest::of_value(&(&self.bundle.pipeline, &self.bundle.post_processing, weights))
    }

    /// Writes a bundle that needs no other file into an empty folder, or completes one.
    pub async fn export(mut self, folder: &Folder) -> anyhow::Result<Bundle> {
        let own: Vec<_> = self.bundle.members.iter().map(Member::file_name).collect();
        if let Some(other) =
            folder.list("").await?.iter().find(|name| !is_hidden(name) && !own.contains(name))
        {
            bail!("{folder} already holds {other}; choose an empty folder");
        }
        for ((member, values), name) in self.bundle.members.iter_mut().zip(&self.values).zip(own) {
            let file = self.network.parameters().encode(&[("", values)], None);
            member.weights = folder.put_object(&name, file.into()).await?;
        }
        // Whoever wins a race has written the same weights.
        let _ = folder.commit(Bundle::MANIFEST, &self.bundle).await?;
        Ok(self.bundle)
    }

    /// Moves the weights to a device.
    pub fn into_predictor(self, compute: &Compute) -> Predictor {
        Predictor::new(compute, self.network, self.bundle.pipeline, self.values)
    }
}

fn is_model_file(name: &str) -> bool {
    [Bundle::MANIFEST, imported::PLANS].contains(&name) || Bundle::ensemble_size(name).is_some()
}

/// The address of the outermost model among a folder's files.
fn only_model_below(folder: &Folder, names: &[String]) -> anyhow::Result<String> {
    let files = names.iter().filter_map(|name| name.rsplit_once('/'));
    let models: BTreeSet<_> =
        files.filter(|(_, name)| is_model_file(name)).map(|(folder, _)| folder).collect();
    let is_outermost =
        |own: &&&str| !own.match_indices('/').any(|(end, _)| models.contains(&own[..end]));
    match models.iter().filter(is_outermost).collect::<Vec<_>>()[..] {
        [only] => Ok(folder.address(only)),
        [] if names.iter().any(|name| name == imported::CHECKPOINT) => {
            bail!(
                "{folder} is one fold; give the folder above it, which has {}, and --folds",
                imported::PLANS
            )
        }
        [] => bail!(
            "{folder} holds no trained model: no {}, and no {} of nnU-Net",
            Bundle::MANIFEST,
            imported::PLANS
        ),
        ref several => bail!(
            "{folder} holds several models; choose one of {:?}",
            &several[..several.len().min(20)]
        ),
    }
}

/// The wanted folds, or without a wish all that are available.
pub(crate) fn choose_folds(available: &[usize], wanted: &[usize]) -> anyhow::Result<Vec<usize>> {
    ensure!(
        wanted.iter().all(|fold| available.contains(fold)),
        "the folds {wanted:?} were asked for, but it has {available:?}"
    );
    Ok(available
        .iter()
        .copied()
        .filter(|fold| wanted.is_empty() || wanted.contains(fold))
        .collect())
}
