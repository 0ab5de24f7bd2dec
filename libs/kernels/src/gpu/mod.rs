//! The tuned operations for GPUs.
//!
//! Channels vary fastest, and a thread takes up to eight of them as one vector of `N`. Activations
//! are stored as `F` and computed in 32 bits; parameters, their gradients and all partial sums have
//! 32 bits. Sums have a fixed order, but for one in `deformable`.

#![expect(clippy::needless_range_loop, reason = "kernels have no iterators")]
#![expect(unsafe_code, reason = "kernels are launched without checks of their indices")]

/// Launches a kernel whose last argument is `F`. The device and `F` are those of the buffer `like`.
macro_rules! launch_on {
    ($kernel:ident, $like:expr, $grid:expr, $($argument:expr),+ $(,)?) => {{
        let like: &Buffer = &$like;
        let crate::gpu::buffer::Grid { count, size } = $grid;
        #[cfg(feature = "wgpu")]
        crate::gpu::source::record(like.client(), stringify!($kernel), |device, target, element| {
            $kernel::create_dummy_kernel(device, target, count.clone(), size, $($argument,)+ element)
        });
        // SAFETY: each caller makes the buffers and the sizes that bound the kernel's indices.
        unsafe { $kernel::launch_unchecked(like.client(), count, size, $($argument,)+ like.element()) };
    }};
}

/// For a kernel whose first argument is its number of threads.
macro_rules! launch {
    ($kernel:ident, $like:expr, $threads:expr, $($argument:expr),+ $(,)?) => {
        launch_on!($kernel, $like, $like.grid($threads), $threads, $($argument),+)
    };
}

mod activation;
mod attention;
mod bias;
mod buffer;
mod channels;
mod columns;
mod cores;
#[cfg(feature = "cuda")]
pub mod cuda;
mod deformable;
mod dense;
mod depthwise;
mod dropout;
mod geometry;
mod graph;
mod implicit;
mod layer_norm;
mod loss;
mod norm;
mod optimiser;
mod parameters;
mod patches;
mod pool;
mod rearrange;
mod remainder;
mod rows;
mod softmax;
#[cfg(feature = "wgpu")]
mod software;
#[cfg(feature = "wgpu")]
mod source;

pub use self::activation::activate;
pub use self::attention::attention;
pub use self::buffer::constant;
pub use self::channels::{beside, channel_means, scale_channels};
pub use self::deformable::deformable_depthwise;
pub use self::dense::convolve;
pub use self::depthwise::depthwise;
pub use self::dropout::dropout;
pub use self::graph::{Graph, Slot};
pub use self::layer_norm::layer_norm;
pub use self::loss::loss_sums;
pub use self::norm::normalise;
pub use self::optimiser::{sum_of_squares, update};
pub use self::parameters::{join, split};
pub use self::pool::max_of_runs;
pub use self::rearrange::{Tables, rearrange};
pub use self::softmax::softmax;
