//! A device's memory: what is free, what is held, and what some work takes.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::resource::{UsageWho, getrusage};
use sysinfo::{Process, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::{Compute, DeviceError};

/// For the patches of a convolution, for timing kernels, and for NCCL.
const GPU_SCRATCH_BYTES: u64 = 2 << 30;

/// Unwinds work that has outgrown its memory.
struct Outgrown;

impl Compute {
    /// Its model, and the bytes that it has free. On a processor, a container's or a batch job's limit counts.
    pub fn inspect(&self) -> anyhow::Result<(String, u64)> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = self.gpu {
            let context = cudarc::driver::CudaContext::new(gpu)?;
            return Ok((context.name()?, context.mem_get_info()?.0 as u64));
        }
        let mut system = System::new()?;
        system.refresh_memory();
        // A container sees its cgroup as the root; a Slurm job is in one further down.
        let limits = [system.cgroup_limits(), of_this_process(Process::cgroup_limits).flatten()];
        let free = limits.iter().flatten().map(|own| own.total_memory.saturating_sub(own.rss));
        Ok(("cpu".into(), free.fold(system.available_memory(), u64::min)))
    }

    /// The bytes that this process holds on it.
    pub fn held_bytes(&self) -> u64 {
        if let Some(pool) = self.device.memory_pool_usage() {
            return pool.bytes_reserved;
        }
        of_this_process(Process::memory).unwrap_or(0)
    }

    /// Those that a step cannot have, besides what its slots take.
    pub fn unavailable_bytes(&self) -> u64 {
        self.needed_bytes() + if self.gpu.is_some() { GPU_SCRATCH_BYTES } else { 0 }
    }

    /// A GPU's pool grows by large pages, so there it goes by what tensors hold, with half as much again
    /// for the gaps between them and for the backward pass.
    fn needed_bytes(&self) -> u64 {
        let pool = self.device.memory_pool_usage();
        pool.map_or_else(|| self.held_bytes(), |own| (own.bytes_in_use + own.bytes_padding) * 3 / 2)
    }

    /// The process's peak resident size; on a GPU, what its memory pool has grown to.
    pub fn peak_memory_mib(&self) -> anyhow::Result<u64> {
        let resident_unit = if cfg!(target_os = "macos") { 1 } else { 1024 };
        let resident = getrusage(UsageWho::RUSAGE_SELF)?.max_rss() as u64 * resident_unit;
        Ok(self.device.memory_pool_usage().map_or(resident, |pool| pool.bytes_reserved) >> 20)
    }

    /// Hands unused memory back, and starts that peak afresh. Only Linux can do so for a process.
    pub fn forget_peak_memory(&self) {
        self.device.memory_cleanup();
        let _ = std::fs::write("/proc/self/clear_refs", "5");
    }

    /// The most that `work` adds to the memory that is held. It calls its argument as it grows, which
    /// ends it once that exceeds `limit`: the system would end the whole process instead.
    pub(crate) fn measure(
        &self,
        limit: u64,
        work: impl FnOnce(Box<dyn Fn() + Send>) -> Result<(), DeviceError>,
    ) -> Result<Option<u64>, DeviceError> {
        let (compute, before, peak) =
            (self.clone(), self.needed_bytes(), Arc::new(AtomicU64::new(0)));
        let seen = peak.clone();
        let check = move || {
            let added = compute.needed_bytes().saturating_sub(before);
            seen.fetch_max(added, Relaxed);
            if added > limit {
                resume_unwind(Box::new(Outgrown));
            }
        };
        let checked = || work(Box::new(check.clone())).map(|()| check());
        match catch_unwind(AssertUnwindSafe(checked)) {
            Ok(outcome) => outcome.map(|()| Some(peak.load(Relaxed))),
            Err(panic) if panic.is::<Outgrown>() => Ok(None),
            Err(panic) => resume_unwind(panic),
        }
    }
}

fn of_this_process<T>(read: impl FnOnce(&Process) -> T) -> Option<T> {
    let (mut system, own) = (System::new().ok()?, sysinfo::Pid::from_u32(std::process::id()));
    let only_memory = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, only_memory);
    system.process(own).map(read)
}
