//! Numbers that may be undefined or infinite.

use serde::{Deserialize, Serialize};
use willis_imaging::percentile;

/// NaN stands for undefined. In JSON that is `null`, and infinity is `"inf"`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(into = "Written", from = "Written")]
pub struct Figure(pub f64);

#[derive(Serialize, Deserialize)]
enum Written {
    #[serde(rename = "inf")]
    Infinite,
    #[serde(untagged)]
    Other(Option<f64>),
}

impl From<Figure> for Written {
    fn from(Figure(value): Figure) -> Self {
        if value.is_infinite() {
            Self::Infinite
        } else {
            Self::Other(value.is_finite().then_some(value))
        }
    }
}

impl From<Written> for Figure {
    fn from(written: Written) -> Self {
        match written {
            Written::Infinite => Self(f64::INFINITY),
            Written::Other(value) => Self(value.unwrap_or(f64::NAN)),
        }
    }
}

/// Some values in short. Those that are not finite are counted, and left out of the rest.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Spread {
    pub mean: Option<f64>,
    /// Dividing by their number.
    pub std: Option<f64>,
    pub median: Option<f64>,
    pub finite: usize,
    pub infinite: usize,
    pub undefined: usize,
}

impl Spread {
    pub(crate) fn of(values: &[f64]) -> Self {
        let finite: Vec<_> = values.iter().copied().filter(|value| value.is_finite()).collect();
        let (centre, undefined) =
            (mean(finite.iter().copied()), values.iter().filter(|value| value.is_nan()).count());
        Self {
            mean: centre,
            std: centre
                .and_then(|centre| mean(finite.iter().map(|value| (value - centre).powi(2))))
                .map(f64::sqrt),
            median: centre.map(|_| percentile(finite.iter().copied(), 50.0)),
            finite: finite.len(),
            infinite: values.len() - finite.len() - undefined,
            undefined,
        }
    }
}

/// Undefined without values.
pub(crate) fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) =
        values.into_iter().fold((0.0, 0), |(sum, count), value| (sum + value, count + 1));
    ratio(sum, count)
}

pub(crate) fn ratio(sum: f64, count: u64) -> Option<f64> {
    (count > 0).then(|| sum / count as f64)
}
