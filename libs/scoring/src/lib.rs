//! Dice, averaged in the ways of Soliman et al. Pure functions: this crate does no I/O.
//!
//! [`Overlap::count`] reduces a case to a few numbers, and [`Scores::new`] turns those of all cases
//! into figures. An undefined figure is `None`, never a number.

mod dice;
mod overlap;

pub use self::dice::{CaseDice, CaseScores, DatasetDice, Scores, SliceDice};
pub use self::overlap::{Counts, Overlap, mean_class_dice};
