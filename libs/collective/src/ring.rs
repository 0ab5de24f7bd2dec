//! Ring all-reduce over TCP.
//!
//! A stretch of the buffer is cut into one segment per member. Each segment travels once around the
//! ring while the members add to it, and once more as the finished sum. A member thus sends and
//! receives less than twice the buffer, however large the gang.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsFd;

use bytemuck::{cast_slice, cast_slice_mut};
use half::bf16;
use nix::poll::PollFlags;
use tokio_util::sync::CancellationToken;

use crate::link::{Passwords, accept, connect, stopped, wait};
use crate::{Broken, Collective, Wire, share};

/// The values in a segment. So few stay in the cache from being received to being sent on.
const SEGMENT_VALUES: usize = 1 << 17;
/// What a member has of a broadcast before it passes that on.
const RELAY_BYTES: usize = 1 << 20;

/// One worker's place in a gang.
#[derive(Clone, Debug)]
pub struct Membership {
    /// This worker's index in `peers`.
    pub rank: usize,
    /// Where each member listens, as `HOST:PORT`.
    pub peers: Vec<String>,
    /// Known to this gang alone.
    pub secret: String,
}

/// A member of a ring. All members have the same byte order.
#[derive(Debug)]
pub struct Ring {
    rank: usize,
    size: usize,
    links: Links,
    arrived: Vec<f32>,
    /// Outgoing and incoming, in bf16.
    rounded: [Vec<u16>; 2],
}

#[derive(Debug)]
struct Links {
    next: TcpStream,
    previous: TcpStream,
    stop: CancellationToken,
}

impl Ring {
    /// Connects to the neighbours, which make the same call. Cancelling `stop` fails this and any
    /// later wait.
    pub fn form(
        listener: &TcpListener,
        membership: &Membership,
        stop: CancellationToken,
    ) -> Result<Self, Broken> {
        let Membership { rank, peers, secret } = membership;
        let (size, forming) = (peers.len(), stop.child_token());
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        let (called, answered) = std::thread::scope(|scope| {
            let answering = scope.spawn(|| {
                accept(listener, &Passwords::new(secret, previous), &forming)
                    .inspect_err(|_| forming.cancel())
            });
            let called = connect(&peers[next], &Passwords::new(secret, *rank), &forming)
                .inspect_err(|_| forming.cancel());
            (called, answering.join().expect("answering does not panic"))
        });
        let called = called.map_err(|error| Broken {
            unreachable: (error.kind() != ErrorKind::Interrupted).then_some(next),
            reason: io::Error::other(format!("cannot connect to {}: {error}", peers[next])),
        });
        let links = Links { next: called?, previous: answered?, stop };
        Ok(Self {
            rank: *rank,
            size,
            links,
            arrived: vec![0.0; SEGMENT_VALUES],
            rounded: Default::default(),
        })
    }

    /// This member's index.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Fails, without waiting, if the gang was stopped or the next member is gone. That one never
    /// writes to this link, so there is nothing to read but its end.
    pub fn check(&self) -> Result<(), Broken> {
        let error = match self.links.next.peek(&mut [0]) {
            _ if self.links.stop.is_cancelled() => stopped(),
            Err(error) if is_passing(&error) => return Ok(()),
            Err(error) => error,
            Ok(_) => closed(),
        };
        Err(self.close(error))
    }

    /// Ends the gang for all members, for this reason.
    pub fn close(&self, reason: io::Error) -> Broken {
        self.links.close(reason)
    }

    fn sum(&mut self, values: &mut [f32], wire: Wire) -> io::Result<()> {
        self.links.agree_on_length(values.len())?;
        let (size, rank) = (self.size, self.rank);
        for stretch in values.chunks_mut(size * SEGMENT_VALUES) {
            let len = stretch.len();
            // The segment that this member sends in a round, and so receives in the round before.
            let segment = |round: usize| share(len, size, (rank + 2 * size - round) % size);
            for round in 0..2 * (size - 1) {
                let [outgoing, incoming] = stretch
                    .get_disjoint_mut([segment(round), segment(round + 1)])
                    .expect("segments do not overlap");
                let is_adding = round < size - 1;
                let arrived =
                    if is_adding { &mut self.arrived[..incoming.len()] } else { &mut *incoming };
                match wire {
                    Wire::F32 => {
                        self.links.exchange(cast_slice(outgoing), cast_slice_mut(arrived))?
                    }
                    Wire::Bf16 => {
                        self.links.exchange_rounded(outgoing, arrived, &mut self.rounded)?
                    }
                }
                if is_adding {
                    incoming.iter_mut().zip(&self.arrived).for_each(|(sum, term)| *sum += term);
                }
            }
        }
        Ok(())
    }

    fn relay(&self, bytes: &mut [u8], root: usize) -> io::Result<()> {
        self.links.agree_on_length(bytes.len())?;
        for part in bytes.chunks_mut(RELAY_BYTES) {
            if self.rank != root {
                self.links.exchange(&[], part)?;
            }
            if (self.rank + 1) % self.size != root {
                self.links.exchange(part, &mut [])?;
            }
        }
        Ok(())
    }
}

impl Links {
    /// Members that are out of step would otherwise add unrelated numbers.
    fn agree_on_length(&self, len: usize) -> io::Result<()> {
        let mut theirs = [0];
        self.exchange(cast_slice(&[len as u64]), cast_slice_mut(&mut theirs))?;
        if theirs != [len as u64] {
            return Err(io::Error::other(format!("it has {} values, not {len}", theirs[0])));
        }
        Ok(())
    }

    /// Sends and receives at once: if all members sent first, full socket buffers would deadlock.
    fn exchange(&self, mut outgoing: &[u8], mut incoming: &mut [u8]) -> io::Result<()> {
        let moved = |transfer: io::Result<usize>| match transfer {
            Ok(0) => Err(closed()),
            Err(error) if is_passing(&error) => Ok(0),
            outcome => outcome,
        };
        while !(outgoing.is_empty() && incoming.is_empty()) {
            let sent = if outgoing.is_empty() { 0 } else { moved((&self.next).write(outgoing))? };
            let received =
                if incoming.is_empty() { 0 } else { moved((&self.previous).read(incoming))? };
            (outgoing, incoming) = (&outgoing[sent..], &mut incoming[received..]);
            if sent + received == 0 {
                let sending =
                    (!outgoing.is_empty()).then(|| (self.next.as_fd(), PollFlags::POLLOUT));
                let receiving =
                    (!incoming.is_empty()).then(|| (self.previous.as_fd(), PollFlags::POLLIN));
                wait(sending.into_iter().chain(receiving), &self.stop)?;
            }
        }
        Ok(())
    }

    /// Rounds the sender's own copy too, so that it ends with the same bits as the others.
    fn exchange_rounded(
        &self,
        outgoing: &mut [f32],
        incoming: &mut [f32],
        [sent, received]: &mut [Vec<u16>; 2],
    ) -> io::Result<()> {
        let widen = |values: &mut [f32], bits: &[u16]| {
            let widened = bits.iter().map(|&bits| f32::from_bits(u32::from(bits) << 16));
            values.iter_mut().zip(widened).for_each(|(value, wide)| *value = wide);
        };
        sent.clear();
        sent.extend(outgoing.iter().map(|&value| bf16::from_f32(value).to_bits()));
        received.resize(incoming.len(), 0);
        self.exchange(cast_slice(sent), cast_slice_mut(received))?;
        widen(outgoing, sent);
        widen(incoming, received);
        Ok(())
    }

    /// Passes a failure on around the ring, so that no member is left waiting.
    fn close(&self, error: io::Error) -> Broken {
        for link in [&self.next, &self.previous] {
            // An error means that it is closed already.
            let _ = link.shutdown(Shutdown::Both);
        }
        error.into()
    }
}

fn closed() -> io::Error {
    io::Error::other("the other end has closed it")
}

fn is_passing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

impl Collective for Ring {
    fn size(&self) -> usize {
        self.size
    }

    fn all_reduce(&mut self, values: &mut [f32], wire: Wire) -> Result<(), Broken> {
        self.sum(values, wire).map_err(|error| self.links.close(error))
    }

    fn broadcast(&mut self, bytes: &mut [u8], root: usize) -> Result<(), Broken> {
        self.relay(bytes, root).map_err(|error| self.links.close(error))
    }
}
