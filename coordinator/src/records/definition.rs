//! What a study's and a model's names stand for. Once recorded, that cannot change: otherwise a
//! run could resume, or be compared, under other data or settings than it began with.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use willis_dataset::split::Fold;
use willis_store::{Digest, Folder};
use willis_study::{Part, Settings, Study};

use crate::preparation::{Cases, PreparedData};

/// By case id.
type Digests = BTreeMap<String, Digest>;

#[derive(Serialize, Deserialize)]
struct Data {
    labels: Vec<u16>,
    scored_labels: Vec<u16>,
    masks: Digests,
    folds: Vec<Fold>,
}

#[derive(Serialize, Deserialize)]
struct Model {
    settings: Settings,
    prepared: Digests,
    pretrained: Option<(Option<Digest>, Part)>,
}

/// Records what is new, and refuses what has changed. Models, folds to run and seeds may be added.
pub async fn check_or_record(
    store: &Folder,
    study: &Study,
    data: &PreparedData,
) -> anyhow::Result<()> {
    let folder = super::study_folder(&study.name);
    let digests = |cases: &Cases, of: fn(&willis_dataset::PreparedCase) -> &Digest| -> Digests {
        cases.iter().map(|(id, case)| (id.clone(), of(case).clone())).collect()
    };
    let ours = Data {
        labels: study.dataset.label_values(),
        scored_labels: study.scored_values(),
        masks: digests(data.cases(&study.models[0].settings), |case| &case.mask_digest),
        folds: study.folds.clone(),
    };
    let recorded = first_recorded(store, &format!("{folder}/data.json"), &ours).await?;
    ours.check_same(&recorded).with_context(|| {
        format!("{store} holds a study {:?} with other data; give this one a new name", study.name)
    })?;

    for model in &study.models {
        let prepared = digests(data.cases(&model.settings), |case| &case.voxels.digest);
        let pretrained = model
            .pretrained
            .as_ref()
            .map(|pretrained| (pretrained.digest.clone(), pretrained.part));
        let ours = Model { settings: model.settings.clone(), prepared, pretrained };
        let recorded =
            first_recorded(store, &format!("{folder}/models/{}.json", model.name), &ours).await?;
        ours.check_same(&recorded).with_context(|| {
            format!(
                "{store} holds a different model {:?} of study {:?}; give the model or the study a new name",
                model.name, study.name
            )
        })?;
    }
    Ok(())
}

async fn first_recorded<T: Serialize + DeserializeOwned>(
    store: &Folder,
    name: &str,
    ours: &T,
) -> anyhow::Result<T> {
    if let Some(recorded) = store.manifest(name).await? {
        return Ok(recorded);
    }
    // Another coordinator may get there first.
    let _ = store.commit(name, ours).await?;
    store.manifest(name).await?.with_context(|| format!("{} has vanished", store.address(name)))
}

impl Data {
    fn check_same(&self, recorded: &Self) -> anyhow::Result<()> {
        ensure!(self.labels == recorded.labels, "its labels were {:?}", recorded.labels);
        ensure!(
            self.scored_labels == recorded.scored_labels,
            "it scored the labels {:?}",
            recorded.scored_labels
        );
        check_same_cases(&self.masks, &recorded.masks, "mask")?;
        ensure!(
            self.folds == recorded.folds,
            "it had another split, in {} folds",
            recorded.folds.len()
        );
        Ok(())
    }
}

impl Model {
    fn check_same(&self, recorded: &Self) -> anyhow::Result<()> {
        let changes: Vec<_> = (self.settings.departures_from(&recorded.settings).into_iter())
            .map(|change| match change.reference.is_null() {
                true => format!("{} was not set", change.key),
                false => format!("{} was {}, not {}", change.key, change.reference, change.value),
            })
            .collect();
        ensure!(changes.is_empty(), "{}", changes.join("; "));
        ensure!(self.pretrained == recorded.pretrained, "it started from other weights");
        check_same_cases(&self.prepared, &recorded.prepared, "image")
    }
}

fn check_same_cases(ours: &Digests, recorded: &Digests, part: &str) -> anyhow::Result<()> {
    for id in ours.keys().chain(recorded.keys()) {
        match (ours.get(id), recorded.get(id)) {
            (Some(_), None) => bail!("it had no case {id}"),
            (None, _) => bail!("it also had a case {id}"),
            (now, then) => ensure!(now == then, "the {part} of {id} has changed"),
        }
    }
    Ok(())
}
