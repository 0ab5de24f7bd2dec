//! Finding, choosing and opening devices.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{bail, ensure};
use burn::tensor::{DType, Device, Tensor, TensorData};
use willis_collective::{Broken, Collective, Ring};
use willis_kernels::Kernels;
use willis_study::{DeviceKind, Precision};

use crate::{Library, cuda_libraries};

/// What this machine and this build offer.
#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    /// The GPUs that can be used.
    pub gpus: usize,
    /// Whether an NVIDIA driver is loaded and its GPUs are not hidden on purpose.
    has_driver: bool,
    cuda_build: bool,
}

impl Hardware {
    /// Looks, without opening a device.
    pub fn detect() -> Self {
        let hidden =
            std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| matches!(&*list, "" | "-1"));
        // The last is where WSL puts the driver.
        let signs =
            ["/proc/driver/nvidia/version", "/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1"];
        Self {
            gpus: gpus().len(),
            has_driver: !hidden && signs.iter().any(|sign| Path::new(sign).exists()),
            cuda_build: cfg!(feature = "cuda"),
        }
    }

    /// The device for a wish, where `None` asks for the best. A machine with GPUs never falls back
    /// to its processor unasked: that would turn hours into weeks.
    pub fn choose(&self, wish: Option<DeviceKind>) -> anyhow::Result<DeviceKind> {
        let situation = match wish {
            Some(DeviceKind::Cpu) => return Ok(DeviceKind::Cpu),
            _ if self.gpus > 0 => return Ok(DeviceKind::Cuda),
            None if !self.has_driver => return Ok(DeviceKind::Cpu),
            None => "this machine has an NVIDIA driver",
            Some(DeviceKind::Cuda) => "--device cuda was given",
        };
        if self.cuda_build {
            bail!(
                "{situation}, but CUDA finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or \
                 choose --device cpu"
            );
        }
        bail!(
            "{situation}, but this build of Willis has no GPU support. Build it with \
             `cargo build --release --features cuda`, or choose --device cpu"
        )
    }
}

/// Asking first matters: without a driver, the first operation on a CUDA device panics.
fn gpus() -> Vec<Device> {
    #[cfg(feature = "cuda")]
    return Device::enumerate(burn::tensor::DeviceType::Cuda).into_vec();
    #[cfg(not(feature = "cuda"))]
    Vec::new()
}

/// Before a GPU's first use. Returns its type of 16 bits: tensor cores have bf16 from Ampere on.
#[cfg(feature = "cuda")]
fn prepare(gpu: usize) -> anyhow::Result<Option<DType>> {
    let context = cudarc::driver::CudaContext::new(gpu)?;
    match willis_kernels::configure_cuda(&context.name()?) {
        Ok(folder) => tracing::info!("compiled kernels are kept in {}", folder.display()),
        Err(error) => tracing::warn!(
            "kernels are compiled anew in every run, as no cache can be written: {error}. Set XDG_CACHE_HOME"
        ),
    }
    Ok((context.compute_capability()?.0 >= 8).then_some(DType::BF16))
}

#[cfg(not(feature = "cuda"))]
fn prepare(_: usize) -> anyhow::Result<Option<DType>> {
    Ok(None)
}

/// An open device, and the kernels to use on it.
#[derive(Clone, Debug)]
pub struct Compute {
    pub(crate) device: Device,
    pub(crate) kernels: Kernels,
    /// Its index, if it is a GPU.
    pub(crate) gpu: Option<usize>,
    /// The type of 16 bits that it computes in fast, if any.
    half: Option<DType>,
    turn: Arc<Mutex<()>>,
}

impl Compute {
    /// Opens the processor or the GPU with this index, and fixes the process's number of threads.
    pub fn open(kind: DeviceKind, gpu: usize, threads: usize) -> anyhow::Result<Self> {
        rayon::ThreadPoolBuilder::new().num_threads(threads).build_global()?;
        if kind == DeviceKind::Cpu {
            return Ok(Self::cpu());
        }
        if let Some(Library { name, remedy, .. }) =
            cuda_libraries().into_iter().find(|own| !own.is_present)
        {
            bail!("{name} is missing; {remedy}");
        }
        let mut gpus = gpus();
        ensure!(gpu < gpus.len(), "there is no GPU {gpu}; CUDA finds {}", gpus.len());
        let half = prepare(gpu)?;
        Ok(Self { gpu: Some(gpu), half, ..Self::on(gpus.swap_remove(gpu)) })
    }

    /// The processor.
    pub fn cpu() -> Self {
        Self::on(Device::flex())
    }

    /// Which kind it is.
    pub fn kind(&self) -> DeviceKind {
        if self.gpu.is_some() { DeviceKind::Cuda } else { DeviceKind::Cpu }
    }

    /// The default for training on it.
    pub fn fastest_precision(&self) -> Precision {
        if self.half.is_some() { Precision::Bf16 } else { Precision::F32 }
    }

    /// Those that it trains in.
    pub fn precisions(&self) -> &'static [Precision] {
        if self.half.is_some() { &[Precision::F32, Precision::Bf16] } else { &[Precision::F32] }
    }

    /// The best means for a gang of such devices to communicate. All members make this call.
    pub fn link(&self, ring: Ring) -> Result<Box<dyn Collective>, Broken> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = self.gpu {
            return willis_collective::add_nccl(ring, gpu);
        }
        Ok(Box::new(ring))
    }

    /// Mesa's software device, on which f16 stands in for bf16.
    #[cfg(all(test, feature = "wgpu"))]
    pub(crate) fn vulkan() -> Self {
        Self { half: Some(DType::F16), ..Self::on(Device::wgpu(burn::tensor::DeviceKind::Cpu)) }
    }

    fn on(device: Device) -> Self {
        let kernels = Kernels::for_device(&device);
        Self { kernels, device, gpu: None, half: None, turn: Arc::default() }
    }

    pub(crate) fn with(self, kernels: Kernels) -> Self {
        Self { kernels, ..self }
    }

    /// The type of activations.
    pub(crate) fn dtype(&self, precision: Precision) -> DType {
        match precision {
            Precision::F32 => DType::F32,
            Precision::Bf16 => self.half.expect("it was asked for its precisions"),
        }
    }

    /// A graph records whatever any thread does on the device. So it is recorded with this held, as is
    /// all that other threads do while a run trains.
    pub(crate) fn take_turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs a pass of a network. On the processor it moves into the pool of threads, so that each
    /// operation starts at once, and not when a sleeping thread has been woken.
    pub(crate) fn run<T: Send>(&self, pass: impl FnOnce() -> T + Send) -> T {
        match self.kernels {
            Kernels::Cpu(_) => crate::awake::run(pass),
            _ => pass(),
        }
    }

    /// Calls `work` on each thread that passes run on, and then on this one.
    pub fn on_every_thread(&self, work: fn()) {
        rayon::broadcast(|_| work());
        work();
    }

    /// It travels flat: CUDA would copy it row by row, and a row is one pixel's channels.
    pub(crate) fn tensor<const D: usize>(&self, values: Vec<f32>, dims: [usize; D]) -> Tensor<D> {
        self.flat(values).reshape(dims)
    }

    pub(crate) fn flat(&self, values: Vec<f32>) -> Tensor<1> {
        let len = values.len();
        Tensor::from_data(TensorData::new(values, [len]), &self.device)
    }
}

/// A device failed. A GPU reports that only when a result is read.
#[derive(Debug, thiserror::Error)]
#[error("the device failed: {0}")]
pub struct DeviceError(pub(crate) String);

/// Waits for a tensor and brings it to the host.
pub(crate) fn read<const D: usize>(tensor: Tensor<D>) -> Result<Vec<f32>, DeviceError> {
    tensor.flatten::<1>(0, D - 1).try_into_vec_as().map_err(|error| DeviceError(error.to_string()))
}

#[cfg(test)]
mod tests {
    use willis_study::DeviceKind::*;

    use super::*;

    #[test]
    fn a_gpu_is_never_passed_over_silently() {
        for ((gpus, has_driver, cuda_build), wish, expected) in [
            ((0, false, false), None, Ok(Cpu)),
            ((0, false, true), None, Ok(Cpu)),
            ((2, true, true), None, Ok(Cuda)),
            ((2, true, true), Some(Cpu), Ok(Cpu)),
            ((0, true, false), Some(Cpu), Ok(Cpu)),
            ((0, true, false), None, Err("--features cuda")),
            ((0, false, false), Some(Cuda), Err("--features cuda")),
            ((0, true, true), None, Err("nvidia-smi")),
        ] {
            match (Hardware { gpus, has_driver, cuda_build }.choose(wish), expected) {
                (Ok(kind), Ok(expected)) => assert_eq!(kind, expected),
                (Err(error), Err(remedy)) => assert!(error.to_string().contains(remedy)),
                mismatch => panic!("{mismatch:?}"),
            }
        }
    }
}
