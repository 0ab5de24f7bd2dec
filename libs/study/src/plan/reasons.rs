//! A plan in words.

use willis_dataset::{Normalisation, Scaling};

use super::{Configuration, ENOUGH_IN_VIEW, MIN_BATCH, Planner, coarsest_first};

/// One choice of a plan.
#[derive(Clone, Debug)]
pub struct Reason {
    /// The configuration that it belongs to, or "all".
    pub scope: &'static str,
    /// What is chosen.
    pub subject: String,
    /// The choice.
    pub value: String,
    /// Why.
    pub because: String,
}

fn sides(sides: impl IntoIterator<Item = f64>) -> String {
    sides
        .into_iter()
        .map(|side| ((side * 1e3).round() / 1e3).to_string())
        .collect::<Vec<_>>()
        .join("x")
}

fn counts(counts: &[usize]) -> String {
    sides(counts.iter().map(|&count| count as f64))
}

impl Planner<'_> {
    /// Every choice for a dataset with these channels. `axis_names` follow the fingerprint's axes.
    pub fn reasons(&self, channels: &[String], axis_names: [&str; 3]) -> Vec<Reason> {
        let (target, median) = (self.target(None, &[]), self.median_spacing());
        let spacing = match self.spacing() == median {
            true => format!("the median of {} cases", self.fingerprint.spacings.len()),
            false => {
                let thick = median[coarsest_first(median)[0]];
                format!(
                    "the median, but slices are few and {} mm thick, so that axis takes its 10th percentile",
                    sides([thick])
                )
            }
        };
        let mut common = vec![
            (
                "axes".into(),
                target.axes.map(|axis| axis_names[axis]).join(", "),
                "the coarsest comes first, and 2d slices across it".into(),
            ),
            ("spacing".into(), format!("{} mm", sides(target.spacing)), spacing),
        ];
        let kept = (100.0 * self.fingerprint.median_relative_size_after_cropping).round();
        for (channel, scaling) in
            channels.iter().zip(Normalisation::Planned.scalings(channels, self.fingerprint))
        {
            let (value, because) = match scaling {
                Scaling::ZScoreMasked => (
                    "z-score of the anatomy".into(),
                    format!("cropping keeps {kept}% of a scan, less than 75%"),
                ),
                Scaling::ZScore | Scaling::ZScoreNonzero => {
                    ("z-score".into(), format!("cropping keeps {kept}% of a scan"))
                }
                Scaling::Ct(known) => (
                    format!(
                        "{} to {}, one z-score",
                        sides([known.percentile_00_5]),
                        sides([known.percentile_99_5])
                    ),
                    "CT has an absolute scale; the range holds 99% of the labelled voxels".into(),
                ),
                Scaling::MinMax | Scaling::Rgb => {
                    ("0 to 1".into(), "the channel's name asks for it".into())
                }
                Scaling::None => ("as it is".into(), "the channel's name asks for it".into()),
            };
            common.push((format!("scale of {channel}"), value, because));
        }
        let own = self
            .configurations(&target)
            .into_iter()
            .map(|(name, own)| (name, self.explain(name, &own)));
        let in_scope = |(scope, rows): (_, Vec<_>)| {
            rows.into_iter().map(move |(subject, value, because)| Reason {
                scope,
                subject,
                value,
                because,
            })
        };
        [("all", common)].into_iter().chain(own).flat_map(in_scope).collect()
    }

    fn explain(&self, name: &str, own: &Configuration) -> Vec<(String, String, String)> {
        let (topology, memory, shape) =
            (&own.topology, self.gpu_memory_gb, sides(own.median_shape.clone()));
        let percent = 100.0 * ENOUGH_IN_VIEW;
        if name == "3d_lowres" {
            let because = format!(
                "a patch shows {percent}% of a case only at this spacing; Willis does not train the cascade"
            );
            return vec![("spacing".into(), format!("{} mm", sides(own.spacing.clone())), because)];
        }
        let patch = match topology
            .patch
            .iter()
            .zip(&own.median_shape)
            .all(|(&side, &median)| side as f64 >= median)
        {
            true => format!("the median case, {shape}, padded for the strides"),
            false => format!("as much of the median case, {shape}, as fits {memory} GB"),
        };
        let halvings: Vec<_> =
            (0..topology.patch.len()).map(|axis| topology.divisor(axis)).collect();
        let flat_stages = topology.kernels.iter().filter(|kernel| kernel.contains(&1)).count();
        let mut stages = format!(
            "sides are halved, the finest first, down to 4 or more: by {}",
            counts(&halvings)
        );
        if flat_stages > 0 {
            stages += &format!("; the first {flat_stages} do not convolve along the coarse axis");
        }
        let (for_memory, for_dataset) = (own.batch_for_memory, own.batch_for_dataset);
        let batch = match for_memory.min(for_dataset) {
            ..MIN_BATCH => "the least there is".into(),
            _ if for_memory <= for_dataset => format!("what fits {memory} GB"),
            _ => format!(
                "more would be too much of the dataset in one step, though {for_memory} fit {memory} GB"
            ),
        };
        let (dice, dice_reason) = match (own.batch_dice, topology.patch.len()) {
            (true, 2) => ("over the batch", "many slices lack a label".into()),
            (true, _) => {
                ("over the batch", format!("a patch shows well under {percent}% of a case"))
            }
            (false, _) => ("per sample", "a patch shows much of a case".into()),
        };
        vec![
            ("patch".into(), counts(&topology.patch), patch),
            ("stages".into(), topology.strides.len().to_string(), stages),
            ("batch".into(), own.batch().to_string(), batch),
            ("Dice loss".into(), dice.into(), dice_reason),
        ]
    }
}
