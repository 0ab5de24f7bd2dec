//! Distances between the surfaces of two masks, by MONAI's definitions.

use serde::{Deserialize, Serialize};
use willis_imaging::{Region, distances, percentile};

use crate::Figure;
use crate::figure::mean;

/// In millimetres. All are undefined if both masks are empty. If one is, the distances are infinite
/// and the shares 0.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SurfaceDistances {
    /// The mean from the prediction to the truth.
    pub asd: Figure,
    /// The mean of both directions' distances together.
    pub assd: Figure,
    /// The larger of the two directions' 95th percentiles.
    pub hd95: Figure,
    /// The largest.
    pub hd: Figure,
    /// Surface Dice: the share of both directions' distances that are at most 1 mm.
    pub nsd_1mm: Figure,
    /// The same for 2 mm.
    pub nsd_2mm: Figure,
}

impl SurfaceDistances {
    pub(crate) fn between(regions: &[Region; 2], spacing: [f64; 3]) -> Self {
        let constant = |distance, share| {
            let (asd, nsd_1mm) = (Figure(distance), Figure(share));
            Self { asd, assd: asd, hd95: asd, hd: asd, nsd_1mm, nsd_2mm: nsd_1mm }
        };
        match regions.each_ref().map(|region| region.runs().is_empty()) {
            [true, true] => return constant(f64::NAN, f64::NAN),
            [false, false] => {}
            _ => return constant(f64::INFINITY, 0.0),
        }
        let [truth, prediction] = regions.each_ref().map(Region::surface);
        // Rounded to 32 bits, or five steps of a header's 0.4 mm would be more than 2 mm.
        let lists = [(&prediction, &truth), (&truth, &prediction)].map(|(from, to)| -> Vec<_> {
            distances(from, to, spacing)
                .into_iter()
                .map(|distance| f64::from(distance as f32))
                .collect()
        });
        let both = || lists.iter().flatten().copied();
        let average = |values: &mut dyn Iterator<Item = f64>| {
            Figure(mean(values).expect("a mask has a surface"))
        };
        let within =
            |tolerance| average(&mut both().map(|distance| f64::from(distance <= tolerance)));
        Self {
            asd: average(&mut lists[0].iter().copied()),
            assd: average(&mut both()),
            hd95: Figure(
                lists.iter().map(|own| percentile(own.iter().copied(), 95.0)).fold(0.0, f64::max),
            ),
            hd: Figure(both().fold(0.0, f64::max)),
            nsd_1mm: within(1.0),
            nsd_2mm: within(2.0),
        }
    }
}
