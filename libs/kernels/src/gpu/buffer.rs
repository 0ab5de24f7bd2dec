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

/// In a cube, at most.
pub const THREADS: usize = 256;

/// The cubes of a launch, and the threads of each.
pub struct Grid {
    pub count: CubeCount,
    pub size: CubeDim,
}

impl Grid {
    pub fn new(cubes: [usize; 3], threads: usize) -> Self {
        let [x, y, z] = cubes.map(|count| count as u32);
        Self { count: CubeCount::Static(x, y, z), size: CubeDim::new_1d(threads as u32) }
    }
}

/// The most values that a thread can read at once from rows of this width.
pub fn vector_len(width: usize) -> usize {
    1 << width.trailing_zeros().min(3)
}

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

    /// Unwritten.
    pub fn empty(&self, len: usize, dtype: DType) -> Self {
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

    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    pub fn client(&self) -> &Client {
        &self.0.client
    }

    /// With at least so many threads.
    pub fn grid(&self, threads: usize) -> Grid {
        let size = CubeDim::new_1d(THREADS as u32);
        Grid { count: calculate_cube_count_elemwise(&self.0.client, threads, size), size }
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
        let target = result.clone().shaped(dims.into());
        #[cfg(feature = "wgpu")]
        if left.shape()[D - 1] > super::software::FEW_TERMS {
            super::software::multiply(left, right, target);
            return result;
        }
        matmul(left, right, Some(target), Default::default(), dtype)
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

/// For a kernel that writes only a part of `target`. CubeCL forgets an earlier launch's failure to fill
/// a buffer once a later one writes it, unless that one also reads it. No launch has zero threads.
#[cube]
pub fn keep_failure<T: CubePrimitive>(target: &mut [T], threads: usize) {
    if threads == 0 {
        target[0] = target[1];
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
