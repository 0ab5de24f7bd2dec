//! Who computes what. Pure functions.
//!
//! Waiting runs are placed first: by priority, then for the user who has the fewest workers, then in
//! their order. Only what is left widens gangs, and a waiting run can always take that back.

mod round;
#[cfg(test)]
mod tests;
mod width;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;

use willis_proto::Offer;
use willis_study::{Needs, Precision};

pub use self::width::{gang_sizes, slots};

pub type WorkerId = u64;

/// A worker that can be given a run.
#[derive(Clone, Copy)]
pub struct Hand<'a> {
    pub offer: &'a Offer,
    pub memory_mib: u64,
    /// Only its ratio to others' has a meaning.
    pub speed: f64,
    /// Whether other workers cannot reach it.
    pub is_solitary: bool,
}

/// Work that wants workers, and those that it has.
#[derive(Clone, Debug)]
pub struct Claim {
    pub wants: Wants,
    /// The parts that its work can be divided into.
    pub groups: usize,
    /// What a gang loses in each step, as the time of so many groups at speed 1.
    pub exchange: f64,
    pub members: Vec<WorkerId>,
    /// Why it has none.
    pub wait: Wait,
}

/// All that decides whether a claim can be placed.
#[derive(Clone, Debug, PartialEq)]
pub struct Wants {
    pub user: Arc<str>,
    pub needs: Arc<Needs>,
    pub precision: Precision,
    /// Where it has failed.
    pub avoid: BTreeSet<WorkerId>,
    /// Predicting is short, and ends a run. It goes first, and is never displaced.
    pub is_finishing: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Wait {
    #[default]
    Undecided,
    NoWorker,
    /// What the worker that comes closest lacks.
    NoneFits(Lack),
    TooFew {
        fitting: usize,
        wanted: usize,
    },
    Busy,
    Reserved,
}

/// From the gravest to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lack {
    Device,
    Gpu,
    Precision,
    Build,
    Memory,
    Trust,
}

/// For each user, when their last run was placed. Of users with equally many workers, the one who
/// has waited longest goes first.
pub type Turns = HashMap<Arc<str>, u64>;

/// Changes the claims' members, and says why those wait that have none. `claims` are in order.
pub fn decide(hands: &BTreeMap<WorkerId, Hand>, claims: &mut [&mut Claim], turns: &mut Turns) {
    let mut round = round::Round::new(hands, claims);
    round.place_waiting(turns);
    round.widen();
}

impl Claim {
    pub fn new(wants: Wants, groups: usize) -> Self {
        Self { wants, groups, exchange: 0.0, members: Vec::new(), wait: Wait::default() }
    }

    pub fn least(&self) -> usize {
        if self.wants.is_finishing { 1 } else { self.wants.needs.min_workers }
    }

    pub fn most(&self) -> usize {
        self.wants.needs.max_workers.min(self.groups).max(1)
    }
}

impl Wants {
    pub fn new(user: Arc<str>, needs: Needs, precision: Precision) -> Self {
        Self { user, needs: needs.into(), precision, avoid: BTreeSet::new(), is_finishing: false }
    }

    pub fn lack(&self, id: WorkerId, Hand { offer, memory_mib, .. }: &Hand) -> Option<Lack> {
        let needs = &self.needs;
        Some(match () {
            () if needs.device.is_some_and(|kind| kind.name() != offer.device) => Lack::Device,
            () if needs
                .gpu
                .as_ref()
                .is_some_and(|name| !offer.model.to_lowercase().contains(name)) =>
            {
                Lack::Gpu
            }
            () if !offer.precisions.iter().any(|own| own == self.precision.name()) => {
                Lack::Precision
            }
            () if needs.build.as_ref().is_some_and(|build| !offer.build.starts_with(build)) => {
                Lack::Build
            }
            () if *memory_mib < needs.memory_mib => Lack::Memory,
            () if self.avoid.contains(&id) => Lack::Trust,
            () => return None,
        })
    }

    /// Why a claim with these wants waits, in words.
    pub fn explain(&self, wait: Wait) -> impl fmt::Display {
        let needs = &self.needs;
        fmt::from_fn(move |out| match wait {
            Wait::Undecided => write!(out, "it is about to be scheduled"),
            Wait::NoWorker => write!(out, "no worker is available"),
            Wait::NoneFits(Lack::Device) => write!(
                out,
                "no worker has the device {}",
                needs.device.map_or("", |own| own.name())
            ),
            Wait::NoneFits(Lack::Gpu) => write!(
                out,
                "no worker has a GPU named {:?}",
                needs.gpu.as_deref().unwrap_or_default()
            ),
            Wait::NoneFits(Lack::Precision) => {
                write!(out, "no worker computes in {}", self.precision.name())
            }
            Wait::NoneFits(Lack::Build) => write!(
                out,
                "no worker has the build {:?}",
                needs.build.as_deref().unwrap_or_default()
            ),
            Wait::NoneFits(Lack::Memory) => {
                write!(out, "no worker has {} MiB free", needs.memory_mib)
            }
            Wait::NoneFits(Lack::Trust) => {
                write!(out, "it has failed on every worker that suits it")
            }
            Wait::TooFew { fitting, wanted } => {
                write!(
                    out,
                    "it needs {wanted} workers of one build that reach each other, and there are {fitting}"
                )
            }
            Wait::Busy => write!(out, "the workers that suit it are busy"),
            Wait::Reserved => {
                write!(out, "workers are being gathered for a run that is ahead of it")
            }
        })
    }
}
