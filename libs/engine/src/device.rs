//! Finding, choosing and opening devices.

use std::path::Path;

use anyhow::{bail, ensure};
use burn::tensor::{Device, Tensor, TensorData};
use willis_dataset::Sample;
use willis_kernels::{Kernels, Map};
use willis_study::{DeviceKind, NetworkSpec};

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

/// An open device, and the kernels to use on it.
#[derive(Clone, Debug)]
pub struct Compute {
    pub(crate) device: Device,
    pub(crate) kernels: Kernels,
    /// Its index, if it is a GPU.
    pub(crate) gpu: Option<usize>,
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
        Ok(Self { gpu: Some(gpu), ..Self::on(gpus.swap_remove(gpu)) })
    }

    /// The processor.
    pub fn cpu() -> Self {
        Self::on(Device::flex())
    }

    /// Which kind it is.
    pub fn kind(&self) -> DeviceKind {
        if self.gpu.is_some() { DeviceKind::Cuda } else { DeviceKind::Cpu }
    }

    pub(crate) fn on(device: Device) -> Self {
        Self { kernels: Kernels::for_device(&device), device, gpu: None }
    }

    pub(crate) fn tensor<const D: usize>(&self, values: Vec<f32>, dims: [usize; D]) -> Tensor<D> {
        Tensor::from_data(TensorData::new(values, dims), &self.device)
    }

    pub(crate) fn flat(&self, values: Vec<f32>) -> Tensor<1> {
        let len = values.len();
        self.tensor(values, [len])
    }

    /// The network's input.
    pub(crate) fn images(&self, samples: &[Sample], network: &NetworkSpec) -> Map {
        let [depth, rows, columns] = network.extent();
        let values = samples.iter().map(|sample| &sample.image[..]).collect::<Vec<_>>().concat();
        self.tensor(values, [samples.len(), depth, rows, columns, network.channels])
    }
}

/// A device failed. A GPU reports that only when a result is read.
#[derive(Debug, thiserror::Error)]
#[error("the device failed: {0}")]
pub struct DeviceError(pub(crate) String);

/// Waits for a tensor and brings it to the host.
pub(crate) fn read<const D: usize>(tensor: Tensor<D>) -> Result<Vec<f32>, DeviceError> {
    tensor.try_into_vec_as().map_err(|error| DeviceError(error.to_string()))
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
