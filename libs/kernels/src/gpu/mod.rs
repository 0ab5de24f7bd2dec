//! The tuned operations for GPUs.
//!
//! A kernel has one thread for each value that it writes, with channels varying fastest, so that
//! neighbouring threads read neighbouring addresses. Activations are stored as `F` and computed in
//! 32 bits; parameters, their gradients and all partial sums have 32 bits. Sizes other than the
//! number of samples are compiled in. Sums have a fixed order, but for one in `deformable`.

#![expect(clippy::needless_range_loop, reason = "kernels have no iterators")]

/// Launches a kernel whose first argument is its number of threads, and whose last is `F`. The
/// device and `F` are those of the buffer `like`.
macro_rules! launch {
    ($kernel:ident, $like:expr, $threads:expr, $($argument:expr),+ $(,)?) => {{
        let (like, threads): (&Buffer, usize) = (&$like, $threads);
        let (client, count, size) = like.grid(threads);
        #[cfg(feature = "wgpu")]
        super::source::record(client, |device, target, element| {
            $kernel::create_dummy_kernel(device, target, count.clone(), size, threads, $($argument,)+ element)
        });
        $kernel::launch(client, count, size, threads, $($argument,)+ like.element());
    }};
}

mod activation;
mod attention;
mod bias;
mod buffer;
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
mod patches;
mod rearrange;
mod softmax;
#[cfg(feature = "wgpu")]
mod source;

pub use self::activation::activate;
pub use self::attention::attention;
pub use self::buffer::constant;
pub use self::deformable::deformable_depthwise;
pub use self::dense::convolve;
pub use self::depthwise::depthwise;
pub use self::dropout::dropout;
pub use self::graph::{Graph, Slot};
pub use self::layer_norm::layer_norm;
pub use self::loss::loss_sums;
pub use self::norm::normalise;
pub use self::optimiser::{sum_of_squares, update};
pub use self::rearrange::{Tables, rearrange};
pub use self::softmax::softmax;
pub use crate::plain::max_of_runs;
