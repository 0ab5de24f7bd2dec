//! What a machine needs for CUDA, which is loaded only when it is used.

/// One such thing.
#[derive(Clone, Debug)]
pub struct Library {
    /// As in messages.
    pub name: String,
    /// Whether it was found.
    pub is_present: bool,
    /// What to do if not.
    pub remedy: &'static str,
}

/// NCCL's version, or why it cannot be used and what to do. Gangs do without it, more slowly.
pub fn nccl_library() -> Result<String, String> {
    #[cfg(feature = "cuda")]
    return willis_collective::nccl_version()
        .map(|code| format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100));
    #[cfg(not(feature = "cuda"))]
    Err("this build has no GPU support".into())
}

/// None in a build without GPU support.
#[cfg(not(feature = "cuda"))]
pub fn cuda_libraries() -> Vec<Library> {
    Vec::new()
}

/// None in a build without GPU support.
#[cfg(feature = "cuda")]
#[expect(unsafe_code, reason = "looking for a library loads it")]
pub fn cuda_libraries() -> Vec<Library> {
    // SAFETY: these are the libraries that CUDA's first use would load, and nothing of them is called.
    let [driver, compiler] = unsafe {
        [cudarc::driver::sys::is_culib_present(), cudarc::nvrtc::sys::is_culib_present()]
    };
    let toolkit = willis_kernels::cuda_path().unwrap_or_else(|| "$CUDA_PATH".into());
    let headers = ["cuda_runtime.h", "cuda_bf16.h", "mma.h", "crt/mma.h"].map(|header| {
        let path = toolkit.join("include").join(header);
        Library {
            name: format!("the header {}", path.display()),
            is_present: path.exists(),
            remedy: "set CUDA_PATH to a CUDA toolkit of 12.8 or later, of the same version as NVRTC",
        }
    });
    let libraries = [
        (
            "the NVIDIA driver (libcuda.so)",
            driver,
            "install it; in a container, ask for a GPU so that it is mounted",
        ),
        (
            "NVRTC (libnvrtc.so)",
            compiler,
            "install that of CUDA 12.8 or later, and add its folder to LD_LIBRARY_PATH",
        ),
    ];
    let libraries = libraries.map(|(name, is_present, remedy)| Library {
        name: name.into(),
        is_present,
        remedy,
    });
    libraries.into_iter().chain(headers).collect()
}
