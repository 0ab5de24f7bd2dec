//! What the members of a gang settle among themselves: whose state counts, when to stop, and
//! whether they still have the same weights.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use willis_collective::{Broken, Collective, GpuCollective, GpuValues, Wire};
use willis_engine::State;
use willis_store::Digest;

use crate::board::{Board, Task};
use crate::replica::Replica;

/// A gang as one member sees it. The time in which it waits for the others is not held against it.
pub struct Gang<'a> {
    pub collective: Box<dyn Collective>,
    pub rank: usize,
    pub board: &'a Board,
}

/// How far a member's replica is.
#[derive(Clone, Copy, PartialEq)]
pub struct Standing {
    pub step: Option<u64>,
    /// Of the generation that took that step. Another one may have rounded otherwise.
    lineage: u64,
}

impl Gang<'_> {
    /// Every member's value, by rank.
    fn gather<T: Pod>(&mut self, own: T) -> Result<Vec<T>, Broken> {
        let mut sums = vec![0.0; self.size() * size_of::<T>()];
        let place = sums[self.rank * size_of::<T>()..].iter_mut();
        place.zip(bytes_of(&own)).for_each(|(sum, &byte)| *sum = byte.into());
        self.all_reduce(&mut sums, Wire::F32)?;
        let bytes: Vec<_> = sums.into_iter().map(|sum| sum as u8).collect();
        Ok(bytes.chunks(size_of::<T>()).map(pod_read_unaligned).collect())
    }

    /// For each question, whether any member says yes.
    pub fn vote<const N: usize>(&mut self, own: [bool; N]) -> Result<[bool; N], Broken> {
        let mut votes = own.map(f32::from);
        self.all_reduce(&mut votes, Wire::F32)?;
        Ok(votes.map(|count| count > 0.0))
    }

    /// Every member's standing, and the rank of the first that is furthest.
    pub fn standings(&mut self, replica: &Replica) -> Result<(Vec<Standing>, usize), Broken> {
        let own = replica.try_read(|own| {
            let gang = own.history.stretches.last().map_or("", |last| &last.gang);
            [own.trainer.steps_taken() + 1, short(&Digest::of(gang.as_bytes()))]
        });
        let standing = |[step, lineage]: [u64; 2]| Standing { step: step.checked_sub(1), lineage };
        let all: Vec<_> = self.gather(own.unwrap_or_default())?.into_iter().map(standing).collect();
        let furthest =
            (0..all.len()).rev().max_by_key(|&rank| all[rank].step).expect("it has a member");
        Ok((all, furthest))
    }

    /// The bytes of the member with the rank `root`.
    pub fn bytes_of_member(&mut self, mut own: Vec<u8>, root: usize) -> Result<Vec<u8>, Broken> {
        let mut len = (own.len() as u64).to_le_bytes();
        self.broadcast(&mut len, root)?;
        own.resize(u64::from_le_bytes(len) as usize, 0);
        self.broadcast(&mut own, root)?;
        Ok(own)
    }

    /// If the replicas differ: the rank of the odd one, provided that most agree.
    pub fn compare(&mut self, state: &State) -> Result<Result<(), Option<usize>>, Broken> {
        if self.size() == 1 {
            return Ok(Ok(()));
        }
        let digests = self.gather(short(&state.digest()))?;
        let count = |digest: &u64| digests.iter().filter(|&other| other == digest).count();
        let most = digests.iter().map(count).max().unwrap_or(0);
        let odd = digests.iter().position(|digest| count(digest) < most);
        Ok(if most == digests.len() {
            Ok(())
        } else {
            Err(odd.filter(|_| 2 * most > digests.len()))
        })
    }

    fn waiting<T>(&mut self, wait: impl FnOnce(&mut dyn Collective) -> T) -> T {
        let task = self.board.begin(Task::Waiting);
        let outcome = wait(&mut *self.collective);
        self.board.begin(task);
        outcome
    }
}

fn short(digest: &Digest) -> u64 {
    u64::from_str_radix(&digest.to_string()[..16], 16).expect("a digest is hexadecimal")
}

impl Collective for Gang<'_> {
    fn size(&self) -> usize {
        self.collective.size()
    }

    fn all_reduce(&mut self, values: &mut [f32], wire: Wire) -> Result<(), Broken> {
        self.waiting(|gang| gang.all_reduce(values, wire))
    }

    fn broadcast(&mut self, bytes: &mut [u8], root: usize) -> Result<(), Broken> {
        self.waiting(|gang| gang.broadcast(bytes, root))
    }

    fn between_gpus(&mut self) -> Option<&mut dyn GpuCollective> {
        self.collective.between_gpus()?;
        Some(self)
    }
}

impl GpuCollective for Gang<'_> {
    fn all_reduce_on_gpu(&mut self, values: GpuValues) -> Result<(), Broken> {
        self.waiting(|gang| {
            gang.between_gpus().expect("it has that link").all_reduce_on_gpu(values)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use willis_collective::{Membership, Ring};
    use willis_engine::Network;
    use willis_study::{Architecture, Optimiser, Recipe, Settings};

    use super::*;

    #[test]
    fn one_flipped_bit_shows_and_a_majority_names_its_replica() {
        let defaults = Recipe::Slices.defaults(Architecture::Unet2d, vec!["a".into()], Vec::new());
        let network =
            Network::new(Settings { width: 2, size: vec![16, 16], ..defaults }.network(2));
        for (size, flipped, expected) in
            [(3, None, Ok(())), (3, Some(1), Err(Some(1))), (2, Some(1), Err(None))]
        {
            let listeners: Vec<_> =
                (0..size).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
            let peers: Vec<_> =
                listeners.iter().map(|own| own.local_addr().unwrap().to_string()).collect();
            let member = |rank: usize| {
                let membership = Membership { rank, peers: peers.clone(), secret: "secret".into() };
                let ring = Ring::form(&listeners[rank], &membership, Default::default()).unwrap();
                let mut state = State::initial(&network, Optimiser::Sgd, 1);
                state.values[7] =
                    f32::from_bits(state.values[7].to_bits() ^ u32::from(flipped == Some(rank)));
                let mut gang = Gang { collective: Box::new(ring), rank, board: &Board::default() };
                assert_eq!(gang.compare(&state).unwrap(), expected);
            };
            std::thread::scope(|scope| {
                (0..size).for_each(|rank| drop(scope.spawn(move || member(rank))))
            });
        }
    }
}
