//! What a model's runs ask of the cluster.

use std::fmt;

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use willis_collective::Wire;

use crate::settings::Keys;

/// What a worker computes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceKind {
    /// The processor.
    Cpu,
    /// An NVIDIA GPU.
    Cuda,
}

impl DeviceKind {
    /// As in a study file.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
        }
    }
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum RequestedDevice {
    Auto,
    Cpu,
    Cuda,
}

/// Unlike its settings, these may change while a model trains.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Needs {
    /// Higher ones go first, and displace lower ones.
    pub priority: i8,
    /// A run waits until it can have so many.
    pub min_workers: usize,
    /// It gets no more than so many.
    pub max_workers: usize,
    /// Unless that is left to the cluster.
    pub device: Option<DeviceKind>,
    /// A part of the GPU's name, in lower case.
    pub gpu: Option<String>,
    /// The least that a worker must have free.
    pub memory_mib: u64,
    /// The start of a worker's build.
    pub build: Option<String>,
    /// How gradients travel.
    pub wire: Wire,
}

impl Needs {
    pub(crate) fn resolve(train: &Keys, own: &Keys) -> anyhow::Result<Self> {
        let min_workers = own.min_workers.or(train.min_workers).unwrap_or(1);
        let max_workers = own.max_workers.or(train.max_workers).unwrap_or(usize::MAX);
        ensure!(min_workers > 0, "min_workers = 0, but it must be 1 or more");
        ensure!(
            min_workers <= max_workers,
            "max_workers = {max_workers}, but it must be {min_workers} or more"
        );
        let memory_gb = own.min_memory_gb.or(train.min_memory_gb).unwrap_or(0.0);
        ensure!(
            (0.0..1e6).contains(&memory_gb),
            "min_memory_gb = {memory_gb}, but it must be from 0 to a million"
        );
        let gpu = own.gpu.as_ref().or(train.gpu.as_ref()).map(|name| name.to_lowercase());
        let device = match own.device.or(train.device) {
            Some(RequestedDevice::Cpu) => Some(DeviceKind::Cpu),
            Some(RequestedDevice::Cuda) => Some(DeviceKind::Cuda),
            Some(RequestedDevice::Auto) | None => gpu.as_ref().map(|_| DeviceKind::Cuda),
        };
        ensure!(
            gpu.is_none() || device != Some(DeviceKind::Cpu),
            "it names a gpu, but device = \"cpu\""
        );
        Ok(Self {
            priority: own.priority.or(train.priority).unwrap_or(0),
            min_workers,
            max_workers,
            device,
            gpu,
            memory_mib: (memory_gb * 1024.0) as u64,
            build: own.build.clone().or(train.build.clone()),
            wire: own.wire.or(train.wire).unwrap_or_default(),
        })
    }
}
