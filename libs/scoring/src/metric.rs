//! The figures of a case that models are compared by.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::CaseFigures;

/// Each is named as its field of [`CaseFigures`], and displays as that key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Metric {
    Dice,
    Asd,
    Assd,
    Hd95,
    #[serde(rename = "nsd_1mm")]
    Nsd1mm,
    #[serde(rename = "nsd_2mm")]
    Nsd2mm,
    LesionF1,
    LesionCountDifference,
    AbsVolumeDifferenceMl,
}

impl Metric {
    /// Every metric.
    pub const ALL: [Self; 9] = [
        Self::Dice,
        Self::Asd,
        Self::Assd,
        Self::Hd95,
        Self::Nsd1mm,
        Self::Nsd2mm,
        Self::LesionF1,
        Self::LesionCountDifference,
        Self::AbsVolumeDifferenceMl,
    ];

    /// Its value in a case; NaN if it is undefined.
    pub fn of(self, case: &CaseFigures) -> f64 {
        match self {
            Self::Dice => case.dice,
            Self::Asd => case.distances.asd.0,
            Self::Assd => case.distances.assd.0,
            Self::Hd95 => case.distances.hd95.0,
            Self::Nsd1mm => case.distances.nsd_1mm.0,
            Self::Nsd2mm => case.distances.nsd_2mm.0,
            Self::LesionF1 => case.lesions.lesion_f1,
            Self::LesionCountDifference => case.lesions.lesion_count_difference as f64,
            Self::AbsVolumeDifferenceMl => case.abs_volume_difference_ml,
        }
    }

    /// Whether it runs from 0 up to a perfect 1. The others are errors, from a perfect 0 upwards.
    pub fn is_share(self) -> bool {
        matches!(self, Self::Dice | Self::Nsd1mm | Self::Nsd2mm | Self::LesionF1)
    }

    /// As the head of a column.
    pub fn title(self) -> &'static str {
        match self {
            Self::Dice => "Volume Dice",
            Self::Asd => "ASD (mm)",
            Self::Assd => "ASSD (mm)",
            Self::Hd95 => "HD95 (mm)",
            Self::Nsd1mm => "Surface Dice, 1 mm",
            Self::Nsd2mm => "Surface Dice, 2 mm",
            Self::LesionF1 => "Lesion F1",
            Self::LesionCountDifference => "Lesion count difference",
            Self::AbsVolumeDifferenceMl => "Volume difference (mL)",
        }
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}
