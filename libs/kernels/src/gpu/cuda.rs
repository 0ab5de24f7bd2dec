//! What only CUDA needs: its caches and its stream, and addresses for other libraries.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use burn::tensor::Tensor;
use cubecl::__private::Runtime;
use cubecl::config::autotune::AutotuneLevel;
use cubecl::config::cache::CacheConfig;
use cubecl::config::streaming::StreamPolicy;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl::cuda::CudaRuntime;

use super::buffer::Buffer;

/// Call it before the first use of a GPU of this model. Returns the folder that keeps compiled kernels
/// and tuning results between runs, or why they are not kept.
pub fn configure_cuda(model: &str) -> io::Result<PathBuf> {
    let mut config = CubeClRuntimeConfig::default();
    // Otherwise each thread gets a stream, with a memory pool of its own.
    config.streaming.policy = StreamPolicy::Single;
    // Otherwise similar sizes share a choice, and a routine that refuses one of them ends the process.
    config.autotune.level = AutotuneLevel::Full;
    let model = model.replace(|own: char| !own.is_ascii_alphanumeric(), "-");
    let folder =
        claim(&CacheConfig::Global.root().with_file_name("willis").join("kernels").join(model));
    (config.compilation.cache, config.autotune.disable_cache) = (folder.is_ok(), folder.is_err());
    if let Ok(folder) = &folder {
        config.environment.path = CacheConfig::Directory(folder.clone());
    }
    CubeClRuntimeConfig::set(config.override_from_env());
    folder
}

/// The first numbered folder that no other process has, for as long as this one lives. A cache is a
/// database, which the hosts that share a home folder must not open at once.
fn claim(parent: &Path) -> io::Result<PathBuf> {
    let mut number = 0;
    loop {
        let folder = parent.join(number.to_string());
        std::fs::create_dir_all(&folder)?;
        let lock = File::create(folder.join("lock"))?;
        match lock.try_lock() {
            Err(std::fs::TryLockError::WouldBlock) => number += 1,
            locked => {
                locked?;
                std::mem::forget(lock);
                return Ok(folder);
            }
        }
    }
}

/// Lets `change` alter the values in place, given their address in the GPU's primary context. All
/// earlier launches have finished by then, and its own must have when it returns.
pub fn with_address<T>(
    values: Tensor<1>,
    change: impl FnOnce(u64) -> T,
) -> Result<(Tensor<1>, T), String> {
    let (dims, values) = (values.dims(), Buffer::read(values).writable());
    let tensor = values.clone().shaped(dims.into());
    let held = cubecl::future::block_on(tensor.client.sync_buffers([&tensor.handle]))
        .and_then(|()| {
            tensor.client.get_resource::<<CudaRuntime as Runtime>::Server>(tensor.handle.clone())
        })
        .map_err(|error| error.to_string())?;
    Ok((values.into_tensor(dims), change(held.resource().ptr)))
}
