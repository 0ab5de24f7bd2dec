//! What a study's and a model's names stand for. Once recorded, that cannot change: otherwise a
//! run could resume, or be compared, under other data or settings than it began with.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use willis_dataset::Survey;
use willis_dataset::split::Fold;
use willis_imaging::Labelling;
use willis_store::{Digest, Folder};
use willis_study::{Needs, Part, Precision, Settings, Study, Surveys, SurveysByChannels};

use super::{DATA, DEVICE, SPLIT, first_recorded};

/// By case id.
type Digests = BTreeMap<String, Digest>;

#[derive(Serialize, Deserialize)]
struct Data {
    labelling: Labelling,
    scored_labels: Vec<u16>,
    masks: Digests,
    folds: Vec<Fold>,
}

#[derive(Serialize, Deserialize)]
struct Model {
    settings: Settings,
    scans: Digests,
    pretrained: Option<(Option<Digest>, Part)>,
}

/// Gives each model that leaves its precision open the recorded one, or else the best for its needs.
pub async fn settle_precisions(
    store: &Folder,
    study: &mut Study,
    best: impl Fn(Needs) -> Precision,
) -> anyhow::Result<()> {
    let folder = super::study_folder(&study.name);
    let device = store.manifest(&format!("{folder}/{DEVICE}")).await?;
    for model in study.models.iter_mut().filter(|own| own.takes_any_precision()) {
        let recorded: Option<Model> = store.manifest(&model_record(&folder, &model.name)).await?;
        let needs = Needs { device: model.needs.device.or(device), ..model.needs.clone() };
        model.choose_precision(recorded.map_or_else(|| best(needs), |own| own.settings.precision));
    }
    Ok(())
}

/// Those that a model of a study trains with.
pub async fn settings(store: &Folder, study: &str, model: &str) -> anyhow::Result<Settings> {
    let recorded: Option<Model> =
        store.manifest(&model_record(&super::study_folder(study), model)).await?;
    Ok(recorded.with_context(|| format!("the settings of {model} have vanished"))?.settings)
}

/// Of the true mask that a study scores a case against.
pub async fn mask_digest(store: &Folder, study: &str, case: &str) -> anyhow::Result<Digest> {
    let recorded: Option<Data> =
        store.manifest(&format!("{}/{DATA}", super::study_folder(study))).await?;
    recorded.and_then(|mut own| own.masks.remove(case)).context("the study has no record of it")
}

fn model_record(study_folder: &str, model: &str) -> String {
    format!("{study_folder}/models/{model}.json")
}

/// Records what is new, and refuses what has changed. Models, folds to run and seeds may be added.
pub async fn check_or_record(
    store: &Folder,
    study: &Study,
    surveys: &SurveysByChannels,
) -> anyhow::Result<()> {
    let folder = super::study_folder(&study.name);
    let digests = |cases: &Surveys, of: fn(&Survey) -> &Digest| -> Digests {
        cases.iter().map(|(id, case)| (id.clone(), of(case).clone())).collect()
    };
    let ours = Data {
        labelling: study.dataset.labelling.clone(),
        scored_labels: study.scored_values(),
        masks: digests(surveys.values().next().expect("a study has channels"), |case| {
            &case.mask_digest
        }),
        folds: study.folds.clone(),
    };
    let recorded = first_recorded(store, &format!("{folder}/{DATA}"), async { Ok(&ours) }).await?;
    ours.check_same(&recorded).with_context(|| {
        format!(
            "{store} holds a study {:?} with other data; give this one a new name, or delete that",
            study.name
        )
    })?;
    store
        .put_object(&format!("{folder}/{SPLIT}"), serde_json::to_vec_pretty(&study.folds)?.into())
        .await?;

    // Recorded models first, so that a study that is refused records none.
    let (known, mut models) =
        (store.list(&format!("{folder}/models")).await?, Vec::from_iter(&study.models));
    let name = |model: &willis_study::Model| model_record(&folder, &model.name);
    models.sort_by_key(|model| !known.contains(&name(model)));
    for model in models {
        let scans = digests(&surveys[&model.settings.channels], |case| &case.scan_digest);
        let pretrained = model
            .pretrained
            .as_ref()
            .map(|pretrained| (pretrained.digest.clone(), pretrained.part));
        let ours = Model { settings: model.settings.clone(), scans, pretrained };
        let recorded = first_recorded(store, &name(model), async { Ok(&ours) }).await?;
        ours.check_same(&recorded).with_context(|| {
            format!(
                "{store} holds a different model {:?} of study {:?}; give the model or the study a new name, or delete the study",
                model.name, study.name
            )
        })?;
    }
    Ok(())
}

impl Data {
    fn check_same(&self, recorded: &Self) -> anyhow::Result<()> {
        let classes = |own: &Labelling| (own.declared(), own.outputs());
        ensure!(
            classes(&self.labelling) == classes(&recorded.labelling),
            "its labels were {:?}",
            recorded.labelling.labels
        );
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
        // Changed scans come first, because they can change the plan.
        if self.settings.channels == recorded.settings.channels {
            check_same_cases(&self.scans, &recorded.scans, "image")?;
        }
        ensure!(changes.is_empty(), "{}", changes.join("; "));
        ensure!(self.pretrained == recorded.pretrained, "it started from other weights");
        Ok(())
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
