//! Self-attention within windows, with a bias for relative positions.

use std::sync::Arc;

use burn::tensor::Tensor;
use willis_kernels::{Map, Rearrangement, ScoreBias, Window};

use super::Bias;
use crate::Pass;
use crate::scope::{Layer, Scope};

/// The order of the outputs of a joint query, key and value layer.
#[derive(Clone, Copy)]
pub enum Packing {
    /// All queries, all keys, all values.
    ByRole,
    /// The query, key and value of one head after another.
    ByHead,
}

/// A function from a map to its queries, keys and values.
pub type Projections = Box<dyn Fn(&Pass, Map) -> [Map; 3] + Send + Sync>;

/// Looks up a table of positions for each pair of a window's tokens. `tokens` are their places and
/// `reach` the table's: it has an entry for each difference from `1 - reach` to `reach - 1`.
pub fn relative_positions(tokens: &[[usize; 3]], reach: [usize; 3]) -> Rearrangement {
    let entry = move |query: &[usize; 3], key: &[usize; 3]| {
        [0, 1, 2].map(|i| query[i] + reach[i] - 1 - key[i])
    };
    let pairs = tokens.iter().flat_map(|query| tokens.iter().map(move |key| entry(query, key)));
    Rearrangement::new(reach.map(|side| 2 * side - 1), [1, tokens.len(), tokens.len()], pairs)
}

impl Scope<'_> {
    /// One stored linear layer, applied as three. Splitting its weight is cheaper than splitting
    /// its output.
    pub fn queries_keys_values(
        &self,
        channels: usize,
        heads: usize,
        packing: Packing,
        bias: Bias,
    ) -> Projections {
        let (weight, bias) = self.weight_and_bias(
            &[3 * channels, channels],
            (bias == Bias::Learned).then_some(3 * channels),
        );
        let runs = match packing {
            Packing::ByRole => 1,
            Packing::ByHead => heads as isize,
        };
        Box::new(move |pass, x| {
            [0, 1, 2].map(|role| {
                let part = |all: Tensor<1>| all.reshape([runs, 3, -1]).narrow(1, role, 1);
                let weight = part(pass.get(weight, &x)).reshape([channels, 1, 1, 1, channels]);
                let bias = bias.map(|bias| part(pass.get(bias, &x)).reshape([channels]));
                pass.kernels.conv(x.clone(), weight, bias, Window::new([1; 3], [0; 3]))
            })
        })
    }

    /// `qkv`, attention and `proj` within windows. `windows` arranges a map as (1, window, token),
    /// and `position_bias` gives (1, 1, query, key, head) on the device of its input.
    pub fn window_attention(
        &self,
        [channels, heads]: [usize; 2],
        packing: Packing,
        (windows, regions): (Rearrangement, Option<Arc<[u8]>>),
        position_bias: Layer,
    ) -> Layer {
        let projections =
            self.at("qkv").queries_keys_values(channels, heads, packing, Bias::Learned);
        let (project, back) =
            (self.at("proj").linear([channels; 2], Bias::Learned), windows.inverse());
        self.layer(move |pass, x| {
            let x = pass.kernels.rearrange(x, &windows);
            let dims @ [samples, _, count, tokens, _] = x.dims();
            let table =
                position_bias(pass, x.clone()).reshape([tokens, tokens, heads]).movedim(2, 0);
            let inputs = projections(pass, x)
                .map(|map| map.reshape([samples * count, tokens, heads, channels / heads]));
            let attended = pass
                .kernels
                .attention(inputs, ScoreBias { table: Some(table), regions: regions.clone() });
            project(pass, pass.kernels.rearrange(attended.reshape(dims), &back))
        })
    }
}
