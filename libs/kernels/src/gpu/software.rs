//! Products on the software device of the tests. It takes seconds to compile Burn's usual kernel for
//! each size, and no GPU with tensor cores runs that one.

use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::tensor::CubeTensor;
use cubek::matmul::definition::{MatmulElems, MatmulGlobalElems};
use cubek::matmul::launch::launch_ref;
use cubek::matmul::multi_level::Strategy;
use cubek::std::InputBinding;

/// Products of no more terms than this still take the way that they take on a GPU.
pub const FEW_TERMS: usize = 3;

pub fn multiply(left: CubeTensor, right: CubeTensor, target: CubeTensor) {
    let (element, client) = (dtype_to_storage_type(target.dtype), target.client.clone());
    let [left, right] = [left, right].map(|own| InputBinding::new(own.binding(), element));
    let mut types =
        MatmulElems::from_globals(&MatmulGlobalElems { lhs: element, rhs: element, out: element });
    launch_ref(&Strategy::Naive.into(), &client, left, right, target.binding(), &mut types)
        .expect("it takes every size");
}
