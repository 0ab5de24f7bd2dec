//! Writing each kernel's CUDA source to the folder in `WILLIS_CUDA_SOURCES`, so that NVRTC can be
//! tried on it without a GPU.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use cubecl::ir::{DeviceProperties, ElemType, FloatKind, TargetProperties};
use cubecl::prelude::*;
use cubecl::{Compiler, CubeKernel};
use cubecl_cpp::shared::{CompilationOptions, CppCompiler};
use cubecl_cpp::target::Cuda;

/// Of the sizes that a kernel is launched with, the first is written.
pub fn record<K: CubeKernel>(
    client: &Client,
    make: impl Fn(Arc<DeviceProperties>, Arc<TargetProperties>, ElemType) -> K,
) {
    static WRITTEN: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let (Ok(folder), name) = (std::env::var("WILLIS_CUDA_SOURCES"), std::any::type_name::<K>())
    else {
        return;
    };
    if !WRITTEN.lock().expect("no holder of the lock panics").insert(name) {
        return;
    }
    let (mut device, mut options) = (client.properties().clone(), CompilationOptions::default());
    cubecl_cpp::register_supported_types(&mut device);
    // As on every GPU from sm_70 on.
    options.supports_features.grid_constants = true;
    let name = Vec::from_iter(name.split("::").skip(2).take(2)).join("-");
    for (kind, suffix) in [(FloatKind::F32, "f32"), (FloatKind::BF16, "bf16")] {
        let kernel =
            make(device.clone().into(), client.target_properties_shared(), ElemType::Float(kind));
        let source = CppCompiler::<Cuda>::default()
            .compile(kernel.define(), &options)
            .expect("CubeCL can translate it");
        std::fs::write(format!("{folder}/{name}.{suffix}.cu"), source.to_string())
            .expect("the folder exists");
    }
}
