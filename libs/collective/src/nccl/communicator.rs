//! Every call to NCCL. The communicator is non-blocking: a call may return `ncclInProgress`, and until
//! `ncclCommGetAsyncError` says otherwise, only an abort may follow, and its stream says nothing.
//!
//! cudarc's safe wrapper blocks while it connects, and so cannot be given up.

#![expect(unsafe_code, reason = "a C library")]

use std::ffi::{CStr, c_int, c_uint};
use std::sync::Arc;

use cudarc::driver::sys::{CUresult, cuStreamQuery};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result as driver};
use cudarc::nccl::sys::{self, ncclDataType_t, ncclRedOp_t, ncclResult_t};

use crate::{GpuValues, Wire};

/// The oldest that cudarc binds to. Non-blocking communicators came with 2.14.
const LEAST_VERSION: i32 = 21_800;
/// Enough to use the protocol and all the channels that gradients do.
const TRIAL_VALUES: usize = 1 << 20;

/// The start of `ncclConfig_t`. NCCL reads `size` bytes, and has defaults for the rest.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cga_cluster_size: c_int,
}

/// Its version code, or why it cannot be used and what to do.
pub fn nccl_version() -> Result<i32, String> {
    if std::env::var_os("WILLIS_NO_NCCL").is_some_and(|value| !value.is_empty()) {
        return Err("WILLIS_NO_NCCL is set".into());
    }
    // SAFETY: it loads the library that the first call would.
    if !unsafe { sys::is_culib_present() } {
        return Err("NCCL (libnccl.so) is missing; install it, and put a link of that name to \
                    libnccl.so.2 in a folder of LD_LIBRARY_PATH"
            .into());
    }
    let mut version = 0;
    // SAFETY: it writes one integer.
    checked("ncclGetVersion", unsafe { sys::ncclGetVersion(&mut version) })?;
    match version >= LEAST_VERSION {
        true => Ok(version),
        false => Err(format!("NCCL has the version code {version}; install 2.18 or later")),
    }
}

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
pub struct Id(pub [u8; 128]);

impl Id {
    pub const EMPTY: Self = Self([0; 128]);

    pub fn new() -> Result<Self, String> {
        let mut id = sys::ncclUniqueId { internal: [0; 128] };
        // SAFETY: it writes one id.
        checked("ncclGetUniqueId", unsafe { sys::ncclGetUniqueId(&mut id) })?;
        Ok(Self(bytemuck::cast(id.internal)))
    }
}

pub struct Communicator {
    handle: sys::ncclComm_t,
    /// Its own, in the GPU's primary context, which the tensors are in too.
    stream: Arc<CudaStream>,
}

// SAFETY: any thread may use a communicator, one at a time, and it is not `Sync`.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Begins to connect.
    pub fn start(gpu: usize, id: Id, rank: usize, size: usize) -> Result<Self, String> {
        // This also makes the GPU this thread's current one, which is the one that NCCL takes.
        let stream = CudaContext::new(gpu).and_then(|own| own.new_stream()).map_err(of_driver)?;
        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: LEAST_VERSION as c_uint,
            blocking: 0,
            cga_cluster_size: c_int::MIN,
        };
        let (mut own, id) = (
            Self { handle: std::ptr::null_mut(), stream },
            sys::ncclUniqueId { internal: bytemuck::cast(id.0) },
        );
        // SAFETY: NCCL copies the id and the configuration, and has set the handle when it returns.
        let status = unsafe {
            let (handle, config) = (&raw mut own.handle, (&raw mut config).cast());
            sys::ncclCommInitRankConfig(handle, size as c_int, id, rank as c_int, config)
        };
        checked("ncclCommInitRankConfig", status).map(|()| own)
    }

    /// It must be idle, and `values` must stay until it is idle again or dropped.
    pub fn start_sum(&self, values: &GpuValues) -> Result<(), String> {
        let GpuValues { address, len, wire } = *values;
        let datatype = match wire {
            Wire::F32 => ncclDataType_t::ncclFloat32,
            Wire::Bf16 => ncclDataType_t::ncclBfloat16,
        };
        self.stream.context().bind_to_thread().map_err(of_driver)?;
        // SAFETY: the maker of `values` vouches for them. One address for both means "in place".
        checked("ncclAllReduce", unsafe {
            let (buffer, stream) = (address as *mut _, self.stream.cu_stream().cast());
            let sum = ncclRedOp_t::ncclSum;
            sys::ncclAllReduce(buffer, buffer, len, datatype, sum, self.handle, stream)
        })
    }

    /// Whether all that was started has ended.
    pub fn is_idle(&self) -> Result<bool, String> {
        if !self.has_launched()? {
            return Ok(false);
        }
        // SAFETY: the stream lives.
        match unsafe { cuStreamQuery(self.stream.cu_stream()) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            // A kernel also ends when it gives up, and the error may be newer than the first look.
            status => status.result().map_err(of_driver).and_then(|()| self.has_launched()),
        }
    }

    fn has_launched(&self) -> Result<bool, String> {
        let mut state = ncclResult_t::ncclSuccess;
        // SAFETY: the handle lives, and it writes one result.
        let status = unsafe { sys::ncclCommGetAsyncError(self.handle, &mut state) };
        checked("ncclCommGetAsyncError", status)?;
        checked("NCCL", state).map(|()| state == ncclResult_t::ncclSuccess)
    }

    /// Sums a buffer that is full of `term`, and returns the sum if that is the same throughout.
    pub fn try_on(
        self,
        term: f32,
        wait: impl FnOnce(&Self) -> Result<(), String>,
    ) -> Result<(Self, f32), String> {
        let (mut host, _context) = (vec![term; TRIAL_VALUES], self.stream.context().clone());
        // SAFETY: the memory is written before it is read.
        let address = unsafe { driver::malloc_sync(4 * TRIAL_VALUES) }.map_err(of_driver)?;
        let trial = move || {
            // SAFETY: both copies cover the allocation exactly, and the second follows the sum's end.
            unsafe {
                let stream = self.stream.cu_stream();
                driver::memcpy_htod_async(address, &host, stream).map_err(of_driver)?;
                self.stream.synchronize().map_err(of_driver)?;
                self.start_sum(&GpuValues::new(address, TRIAL_VALUES, Wire::F32))?;
                wait(&self)?;
                driver::memcpy_dtoh_sync(&mut host, address).map_err(of_driver)?;
            }
            let is_even = host.iter().all(|sum| *sum == host[0]);
            Ok((self, if is_even { host[0] } else { f32::NAN }))
        };
        let outcome = trial();
        // SAFETY: the sum has ended, or was aborted as the closure dropped the communicator.
        unsafe { driver::free_sync(address) }.map_err(of_driver).and(outcome)
    }
}

/// Always an abort: an orderly end waits for peers that may be gone, and no sum is left unfinished
/// here unless the gang has broken.
impl Drop for Communicator {
    fn drop(&mut self) {
        if !self.handle.is_null() {
            let _ = self.stream.context().bind_to_thread();
            // SAFETY: the handle lives, and is not used again.
            let _ = unsafe { sys::ncclCommAbort(self.handle) };
        }
        // An abort ends the kernels. They must be gone before their memory is used again.
        let _ = self.stream.synchronize();
    }
}

fn checked(call: &str, status: ncclResult_t) -> Result<(), String> {
    if matches!(status, ncclResult_t::ncclSuccess | ncclResult_t::ncclInProgress) {
        return Ok(());
    }
    // SAFETY: both return text that stays valid; the second ignores its argument.
    let [kind, detail] = unsafe {
        [sys::ncclGetErrorString(status), sys::ncclGetLastError(std::ptr::null_mut())]
            .map(|text| CStr::from_ptr(text).to_string_lossy())
    };
    Err(format!("{call}: {kind} ({})", detail.trim()))
}

fn of_driver(error: DriverError) -> String {
    format!("the CUDA driver: {error}")
}
