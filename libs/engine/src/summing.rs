//! Adding up a gradient over a gang, on the host or between its GPUs.

use std::time::{Duration, Instant};

use burn::tensor::Tensor;
use rayon::prelude::*;
use willis_collective::{Collective, Wire};

use crate::device::read;
use crate::step::{Agreed, Step};
use crate::{DeviceError, StepError};

/// The loss of a whole batch and its gradient; the same bits on every member.
#[derive(Clone, Debug)]
pub struct Summed {
    /// The loss.
    pub loss: f64,
    pub(crate) gradient: Tensor<1>,
    /// The gradient's length.
    pub(crate) norm: f64,
    /// What the batch norms found, averaged over the batch; laid out like the running statistics.
    pub statistics: Vec<f32>,
    /// How long this member waited for the others.
    pub waited: Duration,
}

impl Summed {
    /// Laid out like the learned weights.
    pub fn gradient(&self) -> Result<Vec<f32>, DeviceError> {
        read(self.gradient.clone())
    }
}

impl Step<'_> {
    /// `own` is this member's result of [`willis_models::Pass::gradient`].
    pub(crate) fn sum(
        &self,
        agreed: &Agreed,
        own: Tensor<1>,
        wire: Wire,
        gang: &mut dyn Collective,
    ) -> Result<Summed, StepError> {
        #[cfg(feature = "gpu")]
        if matches!(self.compute.kernels, willis_kernels::Kernels::Gpu)
            && (gang.size() == 1 || gang.between_gpus().is_some())
        {
            return self.sum_on_gpus(agreed, own, wire, gang);
        }
        let (mut values, waiting) = (read(own)?, Instant::now());
        gang.all_reduce(&mut values[..self.network.parameters().learned_count()], wire)?;
        self.finish_on_host(agreed, values, waiting, gang)
    }

    /// Of `values`, the gradient has been summed and the statistics have not.
    pub(crate) fn finish_on_host(
        &self,
        agreed: &Agreed,
        mut values: Vec<f32>,
        waiting: Instant,
        gang: &mut dyn Collective,
    ) -> Result<Summed, StepError> {
        let statistics = values.split_off(self.network.parameters().learned_count());
        let statistics = self.average(statistics, gang)?;
        let (waited, norm) = (agreed.waited + waiting.elapsed(), norm(&values));
        Ok(Summed {
            loss: agreed.loss,
            gradient: self.compute.flat(values),
            norm,
            statistics,
            waited,
        })
    }

    #[cfg(feature = "gpu")]
    fn sum_on_gpus(
        &self,
        agreed: &Agreed,
        own: Tensor<1>,
        wire: Wire,
        gang: &mut dyn Collective,
    ) -> Result<Summed, StepError> {
        let (learned, [len]) = (self.network.parameters().learned_count(), own.dims());
        let statistics =
            (learned < len).then(|| read(own.clone().slice(learned..len))).transpose()?;
        let mut gradient = own.slice(0..learned);
        if gang.size() > 1 {
            // So that the time of its own backward pass does not count as waiting.
            self.compute.device.sync().map_err(|error| DeviceError(error.to_string()))?;
        }
        let waiting = Instant::now();
        if let Some(link) = gang.between_gpus() {
            gradient = all_reduce_on_gpu(gradient, wire, link)?;
        }
        let statistics = self.average(statistics.unwrap_or_default(), gang)?;
        let waited = agreed.waited + waiting.elapsed();
        let norm = f64::from(read(willis_kernels::sum_of_squares(gradient.clone()))?[0]).sqrt();
        Ok(Summed { loss: agreed.loss, gradient, norm, statistics, waited })
    }

    fn average(
        &self,
        mut sums: Vec<f32>,
        gang: &mut dyn Collective,
    ) -> Result<Vec<f32>, StepError> {
        if !sums.is_empty() {
            gang.all_reduce(&mut sums, Wire::F32)?;
        }
        sums.iter_mut().for_each(|sum| *sum /= self.settings.batch as f32);
        Ok(sums)
    }
}

#[cfg(feature = "cuda")]
#[expect(unsafe_code, reason = "NCCL takes a raw address")]
fn all_reduce_on_gpu(
    values: Tensor<1>,
    wire: Wire,
    link: &mut dyn willis_collective::GpuCollective,
) -> Result<Tensor<1>, StepError> {
    use burn::tensor::DType;
    let ([len], dtype) = (values.dims(), if wire == Wire::Bf16 { DType::BF16 } else { DType::F32 });
    let (sums, outcome) = willis_kernels::with_address(values.cast(dtype), |address| {
        // SAFETY: that many values of that type lie there, and are this closure's alone.
        link.all_reduce_on_gpu(unsafe { willis_collective::GpuValues::new(address, len, wire) })
    })
    .map_err(DeviceError)?;
    outcome?;
    Ok(sums.cast(DType::F32))
}

#[cfg(all(feature = "gpu", not(feature = "cuda")))]
fn all_reduce_on_gpu(
    _: Tensor<1>,
    _: Wire,
    _: &mut dyn willis_collective::GpuCollective,
) -> Result<Tensor<1>, StepError> {
    unreachable!("only CUDA devices are linked")
}

/// Computed in a fixed order, so that all replicas clip by the same factor.
fn norm(values: &[f32]) -> f64 {
    let squares = |chunk: &[f32]| {
        // Separate sums, which the compiler can keep in vectors.
        let mut sums = [0.0; 16];
        let (whole, rest) = chunk.as_chunks::<16>();
        for values in whole {
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value * value);
        }
        sums.into_iter().chain(rest.iter().map(|value| value * value)).map(f64::from).sum::<f64>()
    };
    values.par_chunks(1 << 14).map(squares).collect::<Vec<_>>().iter().sum::<f64>().sqrt()
}
