//! Dice, averaged in the ways of Soliman et al., and the lesion-wise scores of ISLES 2022. Pure
//! functions: this crate does no I/O.
//!
//! [`Overlap::count`] reduces a case to a few numbers, and [`Scores::new`] turns those of all cases
//! into figures. An undefined figure is `None`, never a number.

mod dice;
mod lesions;
mod overlap;
mod post_processing;

pub use self::dice::{CaseDice, CaseScores, DatasetDice, Scores, SliceDice};
pub use self::lesions::Lesions;
pub use self::overlap::{Counts, Overlap, Pair, Rules, mean_class_dice};
pub use self::post_processing::choose_post_processing;
