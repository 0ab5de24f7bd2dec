//! NCCL between the GPUs of a gang, beside the ring that carries everything else.

mod communicator;

use std::io;
use std::time::{Duration, Instant};

pub use self::communicator::nccl_version;
use self::communicator::{Communicator, Id};
use crate::{Broken, Collective, GpuCollective, GpuValues, Ring, Wire};

/// For connecting and a first sum. A member that fails at once leaves the others waiting this long.
const SETUP_TIMEOUT: Duration = Duration::from_secs(90);
/// So long a wait polls without sleeping, which would add a tenth of a millisecond to each step.
const BUSY_WAIT: Duration = Duration::from_millis(5);
const POLL_INTERVAL: Duration = Duration::from_micros(100);

struct Linked {
    /// Closed first: an abort may wait until the other members abort too, which they do when it closes.
    ring: Ring,
    /// Dropping it aborts it.
    communicator: Option<Communicator>,
}

/// Links the members' GPUs, if all of them can; otherwise it says why and returns the ring alone. All
/// members make this call, each with the index of its GPU.
///
/// The id names a port that its maker listens on, so it comes from the first member, around the ring.
pub fn add_nccl(mut ring: Ring, gpu: usize) -> Result<Box<dyn Collective>, Broken> {
    match connect(&mut ring, gpu)? {
        Ok(communicator) => {
            tracing::info!("gradients are summed by NCCL");
            Ok(Box::new(Linked { ring, communicator: Some(communicator) }))
        }
        Err(why) => {
            tracing::warn!("gradients are summed through the host and TCP, which is slower: {why}");
            Ok(Box::new(ring))
        }
    }
}

/// Every member gets the inner error, or none.
fn connect(ring: &mut Ring, gpu: usize) -> Result<Result<Communicator, String>, Broken> {
    let (rank, size, version) = (ring.rank(), ring.size(), nccl_version());
    let mut first_version = version.clone().unwrap_or(0).to_le_bytes();
    ring.broadcast(&mut first_version, 0)?;
    let id = version.and_then(|own| match own == i32::from_le_bytes(first_version) {
        true if rank == 0 => Id::new(),
        true => Ok(Id::EMPTY),
        false => Err("the first worker of its gang lacks this version of NCCL".into()),
    });
    let mut id = match unanimous(ring, id)? {
        Ok(id) => id,
        Err(why) => return Ok(Err(why)),
    };
    ring.broadcast(&mut id.0, 0)?;

    let deadline = Instant::now() + SETUP_TIMEOUT;
    let patience = || match Instant::now() < deadline {
        true => ring.check().map_err(|broken| broken.to_string()),
        false => Err(format!("NCCL did not connect in {SETUP_TIMEOUT:?}; see NCCL_DEBUG=INFO")),
    };
    let connected = Communicator::start(gpu, id, rank, size).and_then(|own| {
        watch(&own, patience)?;
        // NCCL opens its channels at their first use, and most of its troubles show only then.
        let (own, sum) = own.try_on((rank + 1) as f32, |own| watch(own, patience))?;
        match sum == (size * (size + 1) / 2) as f32 {
            true => Ok(own),
            false => Err(format!("NCCL's trial gave the wrong sum {sum}")),
        }
    });
    unanimous(ring, connected)
}

/// Its own outcome, but an error if any other member has one.
fn unanimous<T>(ring: &mut Ring, own: Result<T, String>) -> Result<Result<T, String>, Broken> {
    let mut failures = [f32::from(own.is_err())];
    ring.all_reduce(&mut failures, Wire::F32)?;
    Ok(own.and_then(|own| match failures == [0.0] {
        true => Ok(own),
        false => Err("another worker of its gang cannot use NCCL, and logs why".into()),
    }))
}

/// The watchdog. NCCL does not notice every loss of a peer, and would then wait for ever.
fn watch(own: &Communicator, patience: impl Fn() -> Result<(), String>) -> Result<(), String> {
    let began = Instant::now();
    while !own.is_idle()? {
        patience()?;
        if began.elapsed() < BUSY_WAIT {
            std::thread::yield_now();
        } else {
            std::thread::sleep(POLL_INTERVAL);
        }
    }
    Ok(())
}

impl Collective for Linked {
    fn size(&self) -> usize {
        self.ring.size()
    }

    fn all_reduce(&mut self, values: &mut [f32], wire: Wire) -> Result<(), Broken> {
        self.ring.all_reduce(values, wire)
    }

    fn broadcast(&mut self, bytes: &mut [u8], root: usize) -> Result<(), Broken> {
        self.ring.broadcast(bytes, root)
    }

    fn between_gpus(&mut self) -> Option<&mut dyn GpuCollective> {
        Some(self)
    }
}

impl GpuCollective for Linked {
    fn all_reduce_on_gpu(&mut self, values: GpuValues) -> Result<(), Broken> {
        let patience = || self.ring.check().map_err(|broken| broken.reason.to_string());
        let summed = self.communicator.as_ref().ok_or("it broke before".into()).and_then(|own| {
            own.start_sum(&values)?;
            watch(own, patience)
        });
        if let Err(why) = summed {
            let broken = self.ring.close(io::Error::other(why));
            self.communicator = None;
            return Err(broken);
        }
        // The kernel of a member that aborts stops waiting for data, and may pass on whatever it has.
        // So a sum counts only if all have seen it end.
        self.ring.all_reduce(&mut [0.0], Wire::F32)
    }
}
