//! Products of two stacks of activations, on (group, row, head, column).

use burn::tensor::Tensor;

use super::buffer::{Buffer, differentiable};
use super::cores::PIECE;
use super::product::{Factor, Product};
use crate::Matrices;

/// [`Matrices`] in whole pieces.
#[derive(Clone)]
struct Stack {
    values: Buffer,
    dims: [usize; 4],
    is_transposed: bool,
}

impl Stack {
    fn new(values: Buffer, dims: [usize; 4], is_transposed: bool) -> Self {
        Self { values: values.in_pieces(dims[3]), dims, is_transposed }
    }

    fn transposed(&self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self.clone() }
    }

    fn factor(&self, is_transposed: bool) -> Factor<'_> {
        let [_, rows, _, columns] = self.dims;
        Factor::matrix(&self.values, [rows, columns.next_multiple_of(PIECE)], is_transposed)
    }

    fn times(&self, right: &Self, dims: [usize; 4]) -> Buffer {
        // A right factor that is stored as it is meant has its terms as rows.
        let (left, right) = (self.factor(self.is_transposed), right.factor(!right.is_transposed));
        Product::new(left, right, dims).compute(dims.iter().product(), self.values.dtype())
    }

    /// Its gradient, which is `left` times `right`, stored as it is itself.
    fn gradient(&self, left: &Self, right: &Self) -> Buffer {
        match self.is_transposed {
            false => left.times(right, self.dims),
            true => right.transposed().times(&left.transposed(), self.dims),
        }
    }
}

pub fn product(left: Matrices, right: Matrices) -> Tensor<4> {
    let ([groups, rows, heads, _], [.., columns]) = (left.dims(), right.dims());
    let (dims, device) = ([groups, rows, heads, columns], left.stored.device());
    let [stack_left, stack_right] = [&left, &right].map(|own| {
        let (dims, is_transposed) = (own.stored.dims(), own.is_transposed);
        move |values| Stack::new(values, dims, is_transposed)
    });
    differentiable(
        &device,
        [left, right].map(|own| own.stored.into_dispatch()),
        dims,
        move |[left, right]| {
            let (left, right) = (stack_left(left), stack_right(right));
            (left.times(&right, dims), move |dy: Buffer| {
                let dy = Stack::new(dy, dims, false);
                [left.gradient(&dy, &right.transposed()), right.gradient(&left.transposed(), &dy)]
            })
        },
    )
}
