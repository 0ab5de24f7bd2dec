//! `predict`: from scans to masks in a folder, a few at a time, going on after any bad one.

mod output;
mod table;

use std::sync::Arc;

use anyhow::{Context, ensure};
use futures::StreamExt;
use serde::{Deserialize, Serialize};
use willis_dataset::inputs::{self, InputCase, Inputs, Wanted};
use willis_dataset::{ImageFile, Images, Problem, Problems, compute, read_volume};
use willis_engine::{Compute, Predictor, Segmentation, Trained};
use willis_imaging::{Connectivity, Label, SparseMask, nifti_stem};
use willis_store::{Digest, Folder};
use willis_study::Bundle;

use self::output::{Files, Output};

/// While the device works on one case, the next is read or the last is written.
const CASES_AT_ONCE: usize = 2;

/// What to predict.
pub struct Request<'a> {
    /// Files, folders and bucket prefixes.
    pub inputs: &'a [String],
    /// Where the results go.
    pub out: Folder,
    /// What the files call the model's channels, unless it is the same.
    pub channels: Option<&'a [String]>,
    /// Whether each label's probabilities are written too.
    pub probabilities: bool,
}

/// What came of it. Field names are the keys of the JSON output.
#[derive(Debug, Serialize)]
pub struct Summary {
    /// The folder of the masks.
    pub out: String,
    /// The CSV file in it.
    pub table: String,
    /// The inputs that have their mask.
    pub cases: Vec<Predicted>,
    /// How many of them had it already.
    pub skipped: usize,
    /// Masks and other contrasts among the inputs.
    pub passed_over: usize,
    /// The inputs that have none, and why.
    pub problems: Problems,
}

/// One scan's result.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Predicted {
    /// Names its mask.
    pub case: String,
    /// The path or URL of its first channel.
    pub input: String,
    /// Of its files.
    pub digest: Digest,
    /// For each label.
    pub labels: Vec<Measured>,
    /// How it is unlike the training data.
    pub warnings: Vec<String>,
}

/// One label in one mask.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Measured {
    /// Its value.
    pub label: u16,
    /// Its name.
    pub name: String,
    /// Its 26-connected components.
    pub lesions: usize,
    /// In millilitres.
    pub volume_ml: f64,
}

struct Work {
    predictor: Predictor,
    bundle: Bundle,
    output: Output,
    probabilities: bool,
}

/// `progress` is told of the cases that are done, and of their total.
pub async fn predict(
    model: Trained,
    device: &Compute,
    request: Request<'_>,
    progress: impl Fn(usize, usize),
) -> anyhow::Result<Summary> {
    let bundle = model.bundle.clone();
    let own = bundle.pipeline.wanted();
    let wanted = Wanted { channels: request.channels.unwrap_or(own.channels), ..own };
    ensure!(
        wanted.channels.len() == own.channels.len(),
        "--channels is {:?}, but it needs a name for each of {:?}",
        wanted.channels,
        own.channels
    );
    let Inputs { cases, mut problems, passed_over } = find(&request, wanted).await?;
    ensure!(
        !cases.is_empty(),
        "no input is a scan with the channels {:?}{problems}",
        wanted.channels
    );
    problems.0.iter().for_each(|problem| tracing::error!("{problem}"));

    let output = Output::claim(request.out, model.digest()).await?;
    let work = Arc::new(Work {
        predictor: model.into_predictor(device),
        bundle,
        output,
        probabilities: request.probabilities,
    });
    let total = cases.len();
    let mut outcomes = futures::stream::iter(cases)
        .map(|case| work.clone().finish(case))
        .buffered(CASES_AT_ONCE)
        .enumerate();
    let (mut cases, mut skipped) = (Vec::new(), 0);
    while let Some((index, outcome)) = outcomes.next().await {
        match outcome? {
            Ok((case, was_finished)) => {
                case.warnings
                    .iter()
                    .for_each(|warning| tracing::warn!("{}: {warning}", case.input));
                skipped += usize::from(was_finished);
                cases.push(case);
            }
            Err(own) => {
                own.0.iter().for_each(|problem| tracing::error!("{problem}"));
                problems.0.extend(own.0);
            }
        }
        progress(index + 1, total);
    }
    let table =
        work.output.write_table(&cases, &problems).await.context("cannot write the table")?;
    Ok(Summary {
        out: work.output.folder.to_string(),
        table,
        cases,
        skipped,
        passed_over,
        problems,
    })
}

async fn find(request: &Request<'_>, wanted: Wanted<'_>) -> anyhow::Result<Inputs> {
    let (mut files, mut problems, out) = (Vec::new(), Problems::default(), request.out.address(""));
    for address in request.inputs {
        let is_below_out = |folder: Folder| folder.address("").starts_with(&out);
        ensure!(
            nifti_stem(address).is_some() || !Folder::open(address).is_ok_and(is_below_out),
            "--out holds the input {address}, whose scans could not be told from masks; choose another folder"
        );
        files.extend(inputs::list(address, &mut problems).await);
    }
    let mut inputs = wanted.pair(files);
    inputs.problems.0.extend(problems.0);
    Ok(inputs)
}

impl Work {
    /// A case's result, and whether it was there already; or its problems. An error is the output
    /// folder's, and would befall every other case too.
    async fn finish(
        self: Arc<Self>,
        case: InputCase,
    ) -> anyhow::Result<Result<(Predicted, bool), Problems>> {
        let mut files = Vec::new();
        for (file, readings) in case.files {
            match read_volume(&file.folder, &file.name).await {
                Ok(bytes) => files.push(ImageFile { address: file.address(), bytes, readings }),
                Err(problem) => return Ok(Err(problem.into())),
            }
        }
        let digest =
            Digest::of_value(&files.iter().map(|file| Digest::of(&file.bytes)).collect::<Vec<_>>());
        let id = self.output.name_of(&files[0].address).unwrap_or(case.id);
        match self.output.earlier(&id, &digest, self.probabilities) {
            Ok(Some(earlier)) => return Ok(Ok((earlier, true))),
            Ok(None) => {}
            Err(why) => return Ok(Err(Problem::new(&files[0].address, why).into())),
        }
        let own = self.clone();
        match compute(move || own.segment(id, digest, files)).await {
            Ok((predicted, files)) => {
                self.output.write(&predicted, files).await.map(|()| Ok((predicted, false)))
            }
            Err(problems) => Ok(Err(problems)),
        }
    }

    fn segment(
        &self,
        case: String,
        digest: Digest,
        files: Vec<ImageFile>,
    ) -> Result<(Predicted, Files), Problems> {
        let (images, input) = (Images::decode(&files, None)?, files[0].address.clone());
        drop(files);
        let problem = |error: anyhow::Error| Problem::new(&input, format!("{error:#}"));
        let Segmentation { geometry, mask, probabilities, warnings } =
            self.predictor.segment(images, self.probabilities).map_err(problem)?;
        let mut mask = SparseMask::new(geometry.grid(), &mask);
        self.bundle.post_processing.iter().for_each(|step| step.apply(&mut mask));

        let measure = |label: &Label| {
            let region = mask.select(label.covers());
            Measured {
                label: label.value,
                name: label.name.clone(),
                lesions: region.components(Connectivity::Corners).len(),
                volume_ml: region.count() as f64 * mask.grid().voxel_ml(),
            }
        };
        let labels = self.bundle.pipeline.labelling.labels.iter().map(measure).collect();
        let encode = || {
            let probabilities = probabilities.map(|frames| geometry.encode(&frames)).transpose()?;
            Ok(Files { mask: geometry.encode_labels(&mask.voxels())?, probabilities })
        };
        let files = encode().map_err(problem)?;
        Ok((Predicted { case, input, digest, labels, warnings }, files))
    }
}
