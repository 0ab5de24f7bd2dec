//! Dense memory on a GPU, and functions on it as nodes of the autodiff graph.

use std::collections::BTreeMap;
use std::sync::Mutex;

use burn::backend::cubecl::dtype_to_storage_type;
use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Device, Shape};
use burn_cubecl::Cube;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::kernel::matmul::matmul;
use burn_cubecl::ops::numeric::{empty_device_contiguous_dtype, zeros};
use burn_cubecl::tensor::CubeTensor;
use cubecl::calculate_cube_count_elemwise;
use cubecl::prelude::*;

use crate::node::{self, PLACES, Pullback};

const THREADS_PER_CUBE: u32 = 256;
/// A sum over rows is cut into so many parts at most, of so many rows at least.
const MOST_PARTS: usize = 1024;
const LEAST_ROWS: usize = 16;
/// What one thread of a plain sum adds up, if there are enough threads.
const SERIAL_ROWS: usize = 64;
/// More threads than this keep no GPU busier, and their partial sums take memory.
const ENOUGH_THREADS: usize = 1 << 19;

/// Values in row-major order, without gaps. Clones share them.
#[derive(Clone, Debug)]
pub struct Buffer(CubeTensor);

impl Buffer {
    pub fn of(tensor: CubeTensor) -> Self {
        Self(into_contiguous(tensor))
    }

    /// Of a tensor outside the graph.
    pub fn read<const D: usize>(tensor: burn::tensor::Tensor<D>) -> Self {
        Self::of(primitive(tensor))
    }

    pub fn into_tensor<const D: usize>(self, dims: [usize; D]) -> burn::tensor::Tensor<D> {
        burn::tensor::Tensor::from_primitive::<Cube>(self.shaped(dims.into()))
    }

    pub fn shaped(self, shape: Shape) -> CubeTensor {
        assert_eq!(shape.num_elements(), self.len());
        let CubeTensor { client, device, handle, dtype, .. } = self.0;
        CubeTensor::new_contiguous(client, device, shape, handle, dtype)
    }

    pub fn len(&self) -> usize {
        self.0.meta.num_elements()
    }

    /// Unwritten, and of the same type.
    pub fn fresh(&self, len: usize) -> Self {
        self.empty(len, self.0.dtype)
    }

    /// Unwritten, and of 32 bits.
    pub fn fresh_f32(&self, len: usize) -> Self {
        self.empty(len, DType::F32)
    }

    fn empty(&self, len: usize, dtype: DType) -> Self {
        Self(empty_device_contiguous_dtype(
            self.0.client.clone(),
            self.0.device.clone(),
            [len].into(),
            dtype,
        ))
    }

    pub fn zeros_f32(&self, len: usize) -> Self {
        Self(zeros(self.0.device.clone(), [len].into(), DType::F32))
    }

    /// See [`constant`].
    pub fn constant(&self, values: &[f32]) -> Self {
        Self::read(constant(values, &self.clone().into_tensor([self.len()]).device()))
    }

    /// A table on the same device.
    pub fn indices(&self, values: &[u32]) -> Self {
        let (client, device) = (self.0.client.clone(), self.0.device.clone());
        let handle = client.create_from_slice(u32::as_bytes(values));
        Self(CubeTensor::new_contiguous(client, device, [values.len()].into(), handle, DType::U32))
    }

    pub fn cast_like(self, other: &Self) -> Self {
        // Flat, or Burn would leave gaps between the rows.
        let len = self.len();
        Self::of(burn_cubecl::kernel::cast(self.shaped([len].into()), other.0.dtype))
    }

    /// A copy, unless nothing else refers to it.
    pub fn writable(self) -> Self {
        if self.0.can_mut() { self } else { Self::of(self.0.copy()) }
    }

    pub fn arg(&self) -> BufferArg {
        assert!(
            i32::try_from(self.len()).is_ok(),
            "a tensor of {} values is too large to index",
            self.len()
        );
        self.0.clone().into_buffer_arg()
    }

    pub fn element(&self) -> ElemType {
        dtype_to_storage_type(self.0.dtype)
    }

    pub fn grid(&self, threads: usize) -> (&Client, CubeCount, CubeDim) {
        let size = CubeDim::new_1d(THREADS_PER_CUBE);
        (&self.0.client, calculate_cube_count_elemwise(&self.0.client, threads, size), size)
    }

    /// The sum of its rows of this width, in 32 bits.
    pub fn total(&self, width: usize) -> Self {
        self.total_of(width, Terms::Values)
    }

    pub fn total_of(&self, width: usize, terms: Terms) -> Self {
        let parts = (self.len() / width / SERIAL_ROWS).min(ENOUGH_THREADS / width).max(1);
        let totals = self.fresh_f32(parts * width);
        launch!(add_rows, self, totals.len(), self.arg(), totals.arg(), self.len(), terms);
        if parts == 1 { totals } else { totals.total(width) }
    }

    /// The product of matrices, or of stacks of them, which is added up in 32 bits.
    pub fn product<const D: usize>(
        left: burn::tensor::Tensor<D>,
        right: burn::tensor::Tensor<D>,
    ) -> Self {
        let mut dims = left.dims();
        dims[D - 1] = right.dims()[D - 1];
        let (left, right) = (primitive(left), primitive(right));
        // Burn's own result may have gaps between its rows, and would have to be copied.
        let (result, dtype) = (Self(left.clone()).fresh(dims.iter().product()), left.dtype);
        matmul(left, right, Some(result.clone().shaped(dims.into())), Default::default(), dtype)
            .expect("every device multiplies matrices");
        result
    }
}

fn primitive<const D: usize>(tensor: burn::tensor::Tensor<D>) -> CubeTensor {
    tensor.without_autodiff().try_into_primitive::<Cube>().expect("a tensor on a GPU")
}

/// Uploads the values only the first time, since a process has one device.
pub fn constant(values: &[f32], device: &Device) -> burn::tensor::Tensor<1> {
    static KEPT: Mutex<BTreeMap<Vec<u32>, burn::tensor::Tensor<1>>> = Mutex::new(BTreeMap::new());
    let bits = values.iter().map(|value| value.to_bits()).collect();
    let upload = || burn::tensor::Tensor::from_data(values, &device.clone().without_autodiff());
    let mut kept = KEPT.lock().expect("no holder of the lock panics");
    let tensor = kept.entry(bits).or_insert_with(upload).clone();
    if device.is_autodiff() { tensor.autodiff() } else { tensor }
}

/// What [`Buffer::total_of`] adds up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Terms {
    Values,
    Squares,
}

/// Into how many parts a sum over `rows` is cut, if each part has `width` threads. Part `p` takes
/// every row whose index leaves the remainder `p`.
pub fn parts(rows: usize, width: usize) -> usize {
    (rows / LEAST_ROWS).min(ENOUGH_THREADS / width).clamp(1, MOST_PARTS)
}

/// By part and column.
#[cube(launch, create_dummy_kernel)]
fn add_rows<F: Float>(
    threads: usize,
    x: &[F],
    totals: &mut [f32],
    len: usize,
    #[comptime] terms: Terms,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let mut sum = 0f32;
        for index in range_stepped(ABSOLUTE_POS, len, threads) {
            let value = f32::cast_from(x[index]);
            sum += if comptime![terms == Terms::Squares] { value * value } else { value };
        }
        totals[ABSOLUTE_POS] = sum;
    }
}

/// Applies `forward` to the inputs' values. It returns the output's values and their pullback, which
/// makes the gradients of all inputs from that of the output.
pub fn differentiable<const N: usize, const D: usize, P>(
    device: &Device,
    inputs: [DispatchTensor; N],
    output_dims: [usize; D],
    forward: impl FnOnce([Buffer; N]) -> (Buffer, P) + 'static,
) -> burn::tensor::Tensor<D>
where
    P: FnOnce(Buffer) -> [Buffer; N] + Send + 'static,
{
    differentiable_on_demand(device, inputs, output_dims, |inputs| {
        let (output, pullback) = forward(inputs);
        (output, |gradient, _| pullback(gradient).map(Some))
    })
}

/// As [`differentiable`], with a pullback that is told which gradients are wanted.
pub fn differentiable_on_demand<const N: usize, const D: usize, P>(
    device: &Device,
    inputs: [DispatchTensor; N],
    output_dims: [usize; D],
    forward: impl FnOnce([Buffer; N]) -> (Buffer, P) + 'static,
) -> burn::tensor::Tensor<D>
where
    P: FnOnce(Buffer, [bool; N]) -> [Option<Buffer>; N] + Send + 'static,
{
    let filler = || {
        burn::tensor::Tensor::<1>::empty([1], &device.clone().without_autodiff()).into_dispatch()
    };
    burn::tensor::Tensor::from_dispatch(node::apply::<Cube>(inputs, filler, move |inputs| {
        let shapes = inputs.each_ref().map(TensorMetadata::shape);
        let mut inputs = inputs.into_iter().map(Buffer::of);
        let (output, pullback) = forward([(); N].map(|()| inputs.next().expect("enough places")));
        let pullback = move |gradient, wanted: [bool; PLACES]| {
            let gradients = pullback(Buffer::of(gradient), std::array::from_fn(|own| wanted[own]));
            gradients.into_iter().zip(shapes).map(|(own, shape)| Some(own?.shaped(shape))).collect()
        };
        (output.shaped(output_dims.into()), Pullback(Box::new(pullback)))
    }))
}
