//! Ring all-reduce over TCP.
//!
//! The buffer is cut into one segment per member. Each segment travels once around the ring while
//! the members add to it, and once more as the finished sum. A member thus sends and receives
//! less than twice the buffer, however large the gang.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crate::link::Link;
use crate::{Broken, Collective, share};

/// Values received at a time, so that they are still in cache when they are added.
const CHUNK_VALUES: usize = 1 << 16;

/// One worker's place in a gang.
#[derive(Clone, Debug)]
pub struct Membership {
    /// This worker's index in `peers`.
    pub rank: usize,
    /// Where each member listens.
    pub peers: Vec<SocketAddr>,
    /// Known to this gang alone.
    pub secret: String,
}

/// A member's links to its two neighbours. All members have the same byte order.
#[derive(Debug)]
pub struct Ring {
    rank: usize,
    size: usize,
    next: Link,
    previous: Link,
}

#[derive(Clone, Copy)]
enum Arrival {
    Add,
    Replace,
}

impl Ring {
    /// Connects to the neighbours, which make the same call. Setting `stop` fails this and any
    /// later wait.
    pub fn form(
        listener: &TcpListener,
        membership: &Membership,
        stop: Arc<AtomicBool>,
    ) -> Result<Self, Broken> {
        let (rank, size) = (membership.rank, membership.peers.len());
        let greeting = membership.secret.as_bytes();
        let next = Link::connect(membership.peers[(rank + 1) % size], greeting, stop.clone());
        let next = next.map_err(Broken)?;
        let previous = Link::accept(listener, greeting, stop).map_err(Broken)?;
        Ok(Self { rank, size, next, previous })
    }

    fn sum(&self, values: &mut [f32]) -> io::Result<()> {
        self.agree_on_length(values.len())?;
        let (size, len) = (self.size, values.len());
        // The segment that this member sends in a round, and so receives in the round before.
        let segment = |round: usize| share(len, size, (self.rank + 2 * size - round) % size);
        for round in 0..2 * (size - 1) {
            let [outgoing, incoming] = values
                .get_disjoint_mut([segment(round), segment(round + 1)])
                .expect("segments do not overlap");
            let arrival = if round < size - 1 { Arrival::Add } else { Arrival::Replace };
            self.exchange(outgoing, incoming, arrival)?;
        }
        Ok(())
    }

    /// Members that are out of step would otherwise add unrelated numbers.
    fn agree_on_length(&self, len: usize) -> io::Result<()> {
        let (ours, mut theirs) = ((len as u64).to_ne_bytes(), [0; 8]);
        (&self.next).write_all(&ours)?;
        (&self.previous).read_exact(&mut theirs)?;
        if theirs != ours {
            let theirs = u64::from_ne_bytes(theirs);
            return Err(io::Error::other(format!("it sums {theirs} values, not {len}")));
        }
        Ok(())
    }

    /// Sends and receives at once: if all members sent first, full socket buffers would deadlock.
    fn exchange(&self, outgoing: &[f32], incoming: &mut [f32], arrival: Arrival) -> io::Result<()> {
        std::thread::scope(|scope| {
            let sending = scope.spawn(|| {
                (&self.next).write_all(bytemuck::cast_slice(outgoing)).inspect_err(|_| self.close())
            });
            let received = self.receive(incoming, arrival).inspect_err(|_| self.close());
            sending.join().expect("sending does not panic").and(received)
        })
    }

    fn receive(&self, incoming: &mut [f32], arrival: Arrival) -> io::Result<()> {
        let mut previous = &self.previous;
        match arrival {
            Arrival::Replace => previous.read_exact(bytemuck::cast_slice_mut(incoming)),
            Arrival::Add => {
                let mut buffer = vec![0f32; incoming.len().min(CHUNK_VALUES)];
                for chunk in incoming.chunks_mut(CHUNK_VALUES) {
                    previous.read_exact(bytemuck::cast_slice_mut(&mut buffer[..chunk.len()]))?;
                    chunk.iter_mut().zip(&buffer).for_each(|(sum, term)| *sum += term);
                }
                Ok(())
            }
        }
    }

    /// Passes a failure on around the ring, so that no member is left waiting.
    fn close(&self) {
        self.next.close();
        self.previous.close();
    }
}

impl Collective for Ring {
    fn all_reduce(&mut self, values: &mut [f32]) -> Result<(), Broken> {
        self.sum(values).inspect_err(|_| self.close()).map_err(Broken)
    }
}
