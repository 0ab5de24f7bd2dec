//! Fitting a model to the scans: the defaults that follow from them, and its pipeline.

use anyhow::{anyhow, ensure};
use willis_dataset::patches::default_rotation;
use willis_dataset::slices::Plane;
use willis_dataset::{Appearance, Dataset, Fingerprint, Interpolation, Preprocessing, Survey};

use crate::checks::MAX_BATCH;
use crate::plan::{DEFAULT_GPU_MEMORY_GB, Planner};
use crate::settings::Keys;
use crate::unet::{check_topology, in_3d};
use crate::{Inference, Model, Pipeline, Recipe, Sampling, Settings, Surveys};

impl Model {
    /// Plans on the `known` cases, and checks that all `cases` can be handled.
    pub(crate) fn fit(
        &mut self,
        dataset: &Dataset,
        known: &[&Survey],
        cases: &Surveys,
    ) -> anyhow::Result<Pipeline> {
        let (wishes, fingerprint) =
            (&self.wishes, Fingerprint::of(known, self.settings.channels.len()));
        // The plan builds on those of the model's own keys that it would otherwise choose.
        let followed = Keys {
            axes: wishes.get(|keys| keys.axes),
            spacing: wishes.get(|keys| keys.spacing.clone()),
            size: wishes.get(|keys| keys.size.clone()),
            encoder: self.settings.encoder,
            gpu_memory_gb: self.settings.gpu_memory_gb,
            ..Keys::default()
        };
        let fitted = |keys| wishes.defaults.clone().fitted(keys, dataset, &fingerprint);
        let (settings, _) = wishes.apply(fitted(&followed), dataset)?;
        self.departures = settings.departures_from(&fitted(&Keys::default()));
        self.settings = settings;

        let appearance =
            Appearance::new(&fingerprint, known.iter().map(|case| case.look.zero_share));
        let pipeline = self.settings.pipeline(dataset, &fingerprint, appearance)?;
        for (id, case) in cases {
            let fits = pipeline.preprocessing.check_size(&case.look, pipeline.network.classes);
            fits.map_err(|why| anyhow!("{id}: {why}"))?;
        }
        Ok(pipeline)
    }
}

impl Settings {
    /// Replaces a recipe's stand-ins.
    fn fitted(mut self, followed: &Keys, dataset: &Dataset, fingerprint: &Fingerprint) -> Self {
        let Sampling::Patches(patches) = &mut self.sampling else { return self };
        if self.recipe != Recipe::Nnunet {
            let median = |plane: Plane| {
                let mut sides: Vec<_> =
                    fingerprint.spacings.iter().map(|own| own[plane as usize]).collect();
                sides.sort_by(f64::total_cmp);
                // To a tenth of a micrometre, which hides the header's rounding.
                (sides[sides.len() / 2] * 1e4).round() / 1e4
            };
            patches.spacing = followed.axes.unwrap_or(patches.axes).map(median).into();
            return self;
        }
        let planner = Planner {
            fingerprint,
            labelling: &dataset.labelling,
            cases: fingerprint.spacings.len(),
            encoder: followed.encoder.unwrap_or_default(),
            gpu_memory_gb: followed.gpu_memory_gb.unwrap_or(DEFAULT_GPU_MEMORY_GB),
        };
        let axes = followed.axes.map(|planes| planes.map(|plane| plane as usize));
        let target = planner.target(axes, followed.spacing.as_deref().unwrap_or_default());
        let plan = planner.configuration(
            &target,
            self.architecture.traits().axes,
            followed.size.as_deref(),
        );

        (patches.axes, patches.spacing) =
            (target.axes.map(|axis| Plane::ALL[axis]), plan.spacing.clone());
        (self.batch, self.batch_dice) = (plan.batch().min(MAX_BATCH), plan.batch_dice);
        if self.architecture.is_unet() {
            (self.kernels, self.strides) =
                (Some(plan.topology.kernels), Some(plan.topology.strides));
            self.size = plan.topology.patch;
        } else {
            self.size = self.architecture.nearest_size(&plan.topology.patch);
        }
        self.rotation = default_rotation(in_3d(&self.size));
        self
    }

    /// Of settings that are fitted.
    fn pipeline(
        &self,
        dataset: &Dataset,
        fingerprint: &Fingerprint,
        appearance: Appearance,
    ) -> anyhow::Result<Pipeline> {
        let network = self.network(dataset.labelling.outputs().len());
        if let (Some(kernels), Some(strides)) = (&self.kernels, &self.strides) {
            check_topology(self.size.len(), kernels, strides)?;
            network.check_stages()?;
        }
        let whole = Preprocessing {
            reorient: true,
            axes: [0, 1, 2],
            crop: false,
            scalings: self.normalisation.scalings(&self.channels, fingerprint),
            spacing: Vec::new(),
            interpolation: Interpolation::Linear,
        };
        let (preprocessing, inference) = match &self.sampling {
            Sampling::Slices(own) => (whole, Inference::Slices(own.prediction_planes.clone())),
            Sampling::Patches(own) => {
                ensure!(
                    !own.spacing.is_empty(),
                    "spacing = [], but it needs a length for each axis"
                );
                let (axes, spacing) = (own.axes.map(|plane| plane as usize), own.spacing.clone());
                let mirrored = network.extent().map(|side| own.mirroring && side > 1);
                (
                    Preprocessing {
                        axes,
                        crop: own.crop,
                        spacing,
                        interpolation: own.interpolation,
                        ..whole
                    },
                    Inference::Windows { style: own.windows, overlap: own.overlap, mirrored },
                )
            }
        };
        let numbered =
            if dataset.layout.numbers_channels() { &dataset.channels } else { &self.channels };
        let number =
            |channel| numbered.iter().position(|own| own == channel).expect("it is the dataset's");
        Ok(Pipeline {
            channels: self.channels.clone(),
            numbers: self.channels.iter().map(number).collect(),
            numbered: numbered.len(),
            labelling: dataset.labelling.clone(),
            appearance,
            preprocessing,
            network,
            inference,
        })
    }
}
