//! One round of decisions.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use super::width::step_time;
use super::{Claim, Hand, Turns, Wait, WorkerId};

/// A gang is widened only if that takes its step below this share of the time.
const WORTHWHILE: f64 = 0.95;

pub(super) struct Round<'a, 'b> {
    hands: &'a BTreeMap<WorkerId, Hand<'a>>,
    claims: &'a mut [&'b mut Claim],
    /// The fastest first.
    free: Vec<WorkerId>,
    /// The claims that have members.
    running: BTreeSet<usize>,
    /// The number of each user's workers.
    held: HashMap<Arc<str>, usize>,
    /// Claims that need several workers at once. Later ones leave those alone, or they would starve.
    gathering: Vec<usize>,
}

/// A worker that a claim could get, and the claim that would lose it.
type Source = (WorkerId, Option<usize>);

impl<'a, 'b> Round<'a, 'b> {
    /// Takes from each claim the members that are gone, or that only slow it.
    pub fn new(hands: &'a BTreeMap<WorkerId, Hand<'a>>, claims: &'a mut [&'b mut Claim]) -> Self {
        let (free, running, held, gathering) = Default::default();
        let mut round = Self { hands, claims, free, running, held, gathering };
        let mut taken = BTreeSet::new();
        for index in 0..round.claims.len() {
            let mut members = Vec::new();
            for id in std::mem::take(&mut round.claims[index].members) {
                if round.can_join(index, &members, id) && taken.insert(id) {
                    members.push(id);
                }
            }
            for id in round.narrowed(index, &members) {
                round.assign(index, id);
            }
        }
        let busy: BTreeSet<_> =
            round.running.iter().flat_map(|&index| &round.claims[index].members).collect();
        round.free = hands.keys().filter(|id| !busy.contains(id)).copied().collect();
        round.sort_free();
        round
    }

    pub fn place_waiting(&mut self, turns: &mut Turns) {
        let mut waiting: Vec<_> =
            (0..self.claims.len()).filter(|&index| self.missing(index) > 0).collect();
        waiting.sort_by_key(|&index| {
            (!self.claims[index].wants.is_finishing, self.claims[index].members.is_empty())
        });
        let mut queues: BTreeMap<_, VecDeque<_>> = BTreeMap::new();
        for index in waiting {
            let wants = &self.claims[index].wants;
            queues
                .entry((Reverse(wants.needs.priority), wants.user.clone()))
                .or_default()
                .push_back(index);
        }
        let mut turn = turns.values().max().copied().unwrap_or(0);
        while let Some(next) = queues
            .keys()
            .min_by_key(|(priority, user)| (*priority, self.held_by(user), turns.get(user)))
            .cloned()
        {
            let queue = queues.get_mut(&next).expect("it is a key");
            let index = queue.pop_front().expect("empty queues are removed");
            if self.place(index) {
                turn += 1;
                turns.insert(next.1.clone(), turn);
            } else {
                self.dissolve(index);
                let wait = self.obstacle(index);
                if self.claims[index].least() > 1 && wait == Wait::Busy {
                    self.gathering.push(index);
                }
                self.claims[index].wait = wait;
                // A model's runs follow each other, and would all fare the same.
                while let Some(same) = queue.pop_front_if(|other| {
                    self.claims[*other].members.is_empty()
                        && self.claims[*other].wants == self.claims[index].wants
                }) {
                    self.claims[same].wait = wait;
                }
            }
            if queue.is_empty() {
                queues.remove(&next);
            }
        }
    }

    /// Hands out the free workers, and evens out those that gangs can spare.
    pub fn widen(&mut self) {
        let mut growing: Vec<_> = self.running.iter().copied().collect();
        while !growing.is_empty() {
            let widest = |&index: &usize| {
                let Claim { wants, members, .. } = &*self.claims[index];
                (Reverse(wants.needs.priority), self.held_by(&wants.user), members.len())
            };
            let next = (0..growing.len())
                .min_by_key(|&place| widest(&growing[place]))
                .expect("it is not empty");
            if !self.grow(growing[next]) {
                growing.remove(next);
            }
        }
    }

    fn missing(&self, index: usize) -> usize {
        self.claims[index].least().saturating_sub(self.claims[index].members.len())
    }

    fn spare(&self, index: usize) -> usize {
        self.claims[index].members.len().saturating_sub(self.claims[index].least())
    }

    fn held_by(&self, user: &str) -> usize {
        self.held.get(user).copied().unwrap_or(0)
    }

    fn fits(&self, index: usize, id: WorkerId) -> bool {
        let claim = &self.claims[index];
        let fits = |hand: &Hand| {
            claim.wants.lack(id, hand).is_none() && !(hand.is_solitary && claim.least() > 1)
        };
        self.hands.get(&id).is_some_and(fits)
    }

    /// The members of a gang have one build and one kind of device, and reach each other.
    fn can_join(&self, index: usize, members: &[WorkerId], id: WorkerId) -> bool {
        let agrees = |first: &WorkerId| {
            let (first, own) = (&self.hands[first], &self.hands[&id]);
            let can_talk =
                self.claims[index].wants.is_finishing || !(first.is_solitary || own.is_solitary);
            can_talk
                && (&first.offer.build, &first.offer.device)
                    == (&own.offer.build, &own.offer.device)
        };
        self.fits(index, id) && members.first().is_none_or(agrees)
    }

    fn time(&self, index: usize, members: &[WorkerId]) -> f64 {
        let speeds: Vec<_> = members.iter().map(|id| self.hands[id].speed).collect();
        step_time(self.claims[index].groups, &speeds, self.claims[index].exchange)
    }

    /// The fewest of the fastest members that are as fast as any more of them; in their order.
    fn narrowed(&self, index: usize, members: &[WorkerId]) -> Vec<WorkerId> {
        let (claim, mut fastest) = (&self.claims[index], members.to_vec());
        fastest.sort_by(|a, b| self.hands[b].speed.total_cmp(&self.hands[a].speed));
        let widths = claim.least()..=claim.most().min(members.len());
        let time = |width: &usize| self.time(index, &fastest[..*width]);
        fastest
            .truncate(widths.min_by(|a, b| time(a).total_cmp(&time(b))).unwrap_or(members.len()));
        members.iter().filter(|id| fastest.contains(id)).copied().collect()
    }

    fn assign(&mut self, index: usize, id: WorkerId) {
        self.claims[index].members.push(id);
        *self.held.entry(self.claims[index].wants.user.clone()).or_default() += 1;
        self.running.insert(index);
    }

    fn withdraw(&mut self, index: usize, id: WorkerId) {
        self.claims[index].members.retain(|&member| member != id);
        self.held.entry(self.claims[index].wants.user.clone()).and_modify(|held| *held -= 1);
        self.free.push(id);
    }

    fn dissolve(&mut self, index: usize) {
        if self.running.remove(&index) {
            self.claims[index].members.clone().into_iter().for_each(|id| self.withdraw(index, id));
            self.claims[index].wait = Wait::Busy;
            self.sort_free();
        }
    }

    fn sort_free(&mut self) {
        self.free.sort_by(|a, b| self.hands[b].speed.total_cmp(&self.hands[a].speed));
    }

    fn take(&mut self, index: usize, sources: &[Source]) {
        for &(id, loser) in sources {
            if let Some(loser) = loser.filter(|&loser| self.claims[loser].members.contains(&id)) {
                self.withdraw(loser, id);
                if self.missing(loser) > 0 {
                    self.dissolve(loser);
                }
            }
            self.free.retain(|&free| free != id);
            self.assign(index, id);
        }
    }

    /// The members that other claims have, of each no more than `count` says; the latest first.
    fn members_of<'s>(
        &'s self,
        losers: Vec<usize>,
        count: impl Fn(usize) -> usize + 's,
        is_wanted: impl Fn(WorkerId) -> bool + Copy + 's,
    ) -> impl Iterator<Item = Source> + 's {
        losers.into_iter().flat_map(move |loser| {
            let members = self.claims[loser].members.iter().rev().filter(move |&&id| is_wanted(id));
            members.take(count(loser)).map(move |&id| (id, Some(loser)))
        })
    }

    /// Gives a claim its least number of workers: free ones, then spare ones, then by displacing.
    fn place(&mut self, index: usize) -> bool {
        let (members, missing) = (&self.claims[index].members, self.missing(index));
        let is_open = |id| {
            self.can_join(index, members, id)
                && !self.gathering.iter().any(|&own| self.fits(own, id))
        };
        let (mut by_kind, mut chosen) = (BTreeMap::<_, Vec<Source>>::new(), None);
        let mut consider = |source: Source| {
            let offer = self.hands[&source.0].offer;
            let same = by_kind.entry((&offer.build, &offer.device)).or_default();
            same.extend((!same.iter().any(|own| own.0 == source.0)).then_some(source));
            chosen = (same.len() == missing).then(|| same.clone());
            chosen.is_some()
        };
        let _ = self.free.iter().any(|&id| is_open(id) && consider((id, None))) || {
            let mut widest: Vec<_> =
                self.running.iter().copied().filter(|&own| self.spare(own) > 0).collect();
            widest.sort_by_key(|&own| {
                (self.claims[own].wants.needs.priority, Reverse(self.spare(own)))
            });
            self.members_of(widest, |own| self.spare(own), is_open).any(&mut consider)
                || self
                    .members_of(self.victims(index, is_open), |_| usize::MAX, is_open)
                    .any(&mut consider)
        };
        chosen.map(|sources| self.take(index, &sources)).is_some()
    }

    /// The runs that a claim may displace: those of lower priority, and as many of another user's as
    /// leave that user with no fewer workers than its own then has.
    fn victims(&self, index: usize, is_open: impl Fn(WorkerId) -> bool) -> Vec<usize> {
        let (own, mut left) = (&self.claims[index].wants, self.held.clone());
        let mut victims: Vec<_> = self.running.iter().copied().rev().collect();
        victims.retain(|&victim| self.claims[victim].wants.needs.priority <= own.needs.priority);
        victims.sort_by_cached_key(|&victim| {
            let wants = &self.claims[victim].wants;
            (wants.needs.priority, Reverse(self.held_by(&wants.user)))
        });
        let fair = self.held_by(&own.user) + self.missing(index);
        victims.retain(|&victim| {
            let Claim { wants, members, .. } = &*self.claims[victim];
            let left = left.get_mut(&wants.user).expect("it has members");
            let is_due = wants.needs.priority < own.needs.priority || *left >= fair + members.len();
            let is_victim = is_due && !wants.is_finishing && members.iter().any(|&id| is_open(id));
            *left -= if is_victim { members.len() } else { 0 };
            is_victim
        });
        victims
    }

    fn obstacle(&self, index: usize) -> Wait {
        let (claim, mut by_kind) = (&self.claims[index], BTreeMap::<_, usize>::new());
        let fitting: Vec<_> = self.hands.iter().filter(|(id, _)| self.fits(index, **id)).collect();
        fitting.iter().for_each(|(_, hand)| {
            *by_kind.entry((&hand.offer.build, &hand.offer.device)).or_default() += 1
        });
        let lacks = self.hands.iter().map(|(&id, hand)| claim.wants.lack(id, hand));
        let is_reserved = |id| self.gathering.iter().any(|&own| self.fits(own, id));
        match (lacks.collect::<Option<Vec<_>>>(), by_kind.into_values().max().unwrap_or(0)) {
            (Some(lacks), _) => lacks.into_iter().max().map_or(Wait::NoWorker, Wait::NoneFits),
            (_, fitting) if fitting < claim.least() => {
                Wait::TooFew { fitting, wanted: claim.least() }
            }
            _ if fitting.iter().all(|(id, _)| is_reserved(**id)) => Wait::Reserved,
            _ => Wait::Busy,
        }
    }

    /// Gives a claim the fewest workers that make it faster, if there are such.
    fn grow(&mut self, index: usize) -> bool {
        let Claim { wants, members, .. } = &*self.claims[index];
        let room = self.claims[index].most().saturating_sub(members.len());
        if room == 0 {
            return false;
        }
        let is_open = |id| self.can_join(index, members, id);
        let mut sources: Vec<Source> =
            self.free.iter().filter(|&&id| is_open(id)).take(room).map(|&id| (id, None)).collect();
        if sources.is_empty() {
            let is_richer =
                |other: &Claim| match other.wants.needs.priority.cmp(&wants.needs.priority) {
                    std::cmp::Ordering::Equal if other.wants.user == wants.user => {
                        other.members.len() > members.len() + 1
                    }
                    std::cmp::Ordering::Equal => {
                        self.held_by(&other.wants.user) > self.held_by(&wants.user) + 1
                    }
                    order => order.is_lt(),
                };
            let richer = self
                .running
                .iter()
                .copied()
                .filter(|&own| self.spare(own) > 0 && is_richer(self.claims[own]));
            sources.extend(self.members_of(richer.collect(), |_| 1, is_open).next());
        }
        if sources.is_empty() {
            return false;
        }
        let (limit, mut wider) = (WORTHWHILE * self.time(index, members), members.clone());
        let enough = sources.iter().position(|source| {
            wider.push(source.0);
            self.time(index, &wider) < limit
        });
        enough.map(|last| self.take(index, &sources[..=last])).is_some()
    }
}
