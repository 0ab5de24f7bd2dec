//! Writing each kernel's CUDA source to the folder in `WILLIS_CUDA_SOURCES`, so that NVRTC can be
//! tried on it without a GPU.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use cubecl::ir::{DeviceProperties, ElemType, FloatKind, TargetProperties};
use cubecl::prelude::*;
use cubecl::{Compiler, CubeKernel};
use cubecl_cpp::cuda::arch::CudaArchitecture;
use cubecl_cpp::cuda::supported_mma_combinations;
use cubecl_cpp::shared::{CompilationOptions, CppCompiler, register_mma_features};
use cubecl_cpp::target::Cuda;

/// Of each kernel. What is compiled in differs from one to the next.
const VARIANTS: usize = 6;

/// Writes a kernel's first variants: in 32 bits for GPUs without and with tensor cores, and in bf16.
pub fn record<K: CubeKernel>(
    client: &Client,
    name: &'static str,
    make: impl Fn(Arc<DeviceProperties>, Arc<TargetProperties>, ElemType) -> K,
) {
    static WRITTEN: Mutex<BTreeMap<&str, Vec<KernelId>>> = Mutex::new(BTreeMap::new());
    let Ok(folder) = std::env::var("WILLIS_CUDA_SOURCES") else { return };
    let mut written = WRITTEN.lock().expect("no holder of the lock panics");
    let (variants, target) = (written.entry(name).or_default(), client.target_properties_shared());
    let id = make(client.properties_shared(), target.clone(), ElemType::Float(FloatKind::F32)).id();
    if variants.len() == VARIANTS || variants.contains(&id) {
        return;
    }
    variants.push(id);
    let name = format!("{name}-{}", variants.len());
    let mut options = CompilationOptions::default();
    // As on every GPU from sm_70 on.
    options.supports_features.grid_constants = true;
    for (version, kind, suffix) in
        [(75, FloatKind::F32, "f32"), (80, FloatKind::F32, "tf32"), (80, FloatKind::BF16, "bf16")]
    {
        let mut device = client.properties().clone();
        cubecl_cpp::register_supported_types(&mut device);
        register_mma_features(
            supported_mma_combinations(&CudaArchitecture { version, tensor_cores: true }),
            &mut device,
        );
        let mut definition = make(device.into(), target.clone(), ElemType::Float(kind)).define();
        definition.settings.execution_mode = ExecutionMode::Unchecked;
        let source = CppCompiler::<Cuda>::default()
            .compile(definition, &options)
            .expect("CubeCL can translate it");
        std::fs::write(format!("{folder}/{name}.{suffix}.cu"), source.to_string())
            .expect("the folder exists");
    }
}
