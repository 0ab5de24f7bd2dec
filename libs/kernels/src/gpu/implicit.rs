//! Choosing, for each size of a forward convolution, the fastest of Burn's implicit products and the
//! explicit one.

use burn_cubecl::CubeTuneId;
use burn_cubecl::tensor::CubeTensor;
use cubecl::tune::{LocalTuner, Tunable, TunableSet};
use cubek::convolution::{
    AcceleratedTileKind, ConvAlgorithm, ConvolutionArgs, ConvolutionInputs, Strategy, launch_ref,
};
use cubek::matmul::definition::{MatmulElems, MatmulGlobalElems};
use cubek::std::InputBinding;

use super::buffer::Buffer;
use super::patches;
use crate::window::{ConvShape, Direction};

/// The pairs that Burn tries too.
const ROUTINES: [(ConvAlgorithm, AcceleratedTileKind); 6] = [
    (ConvAlgorithm::SimpleSyncCyclic, AcceleratedTileKind::Cmma),
    (ConvAlgorithm::SimpleSyncStrided, AcceleratedTileKind::Mma),
    (ConvAlgorithm::SimpleAsyncCyclic, AcceleratedTileKind::Cmma),
    (ConvAlgorithm::SimpleAsyncStrided, AcceleratedTileKind::Mma),
    (ConvAlgorithm::SimpleAsyncTma, AcceleratedTileKind::Cmma),
    (ConvAlgorithm::SimpleAsyncTma, AcceleratedTileKind::Mma),
];

/// Timing takes long on the software device of the tests, which has no tensor cores to choose from.
const MOST_PIXELS: usize = if cfg!(feature = "wgpu") { 128 } else { u32::MAX as usize };

/// The input, the weight and their shape.
type Problem = (Buffer, Buffer, ConvShape);

pub fn fastest(x: &Buffer, weight: &Buffer, shape: ConvShape) -> Buffer {
    static TUNER: LocalTuner<String, CubeTuneId> = LocalTuner::new(module_path!());
    // The routines are told only of the padding before the map.
    if shape.window.padding != shape.window.padding_after || shape.pixels() > MOST_PIXELS {
        return patches::forward(x, weight, shape);
    }
    let CubeTensor { client, device, .. } = x.clone().shaped([x.len()].into());
    let id = CubeTuneId::new(&client, &device);
    let candidates = TUNER.init(&id, || {
        // Exact, as a routine that suits one size may refuse a similar one.
        let key = |(x, _, shape): &Problem| format!("{:?} {shape:?}", x.element());
        let explicit = |(x, weight, shape): Problem| {
            let y = patches::forward(&x, &weight, shape);
            Ok::<_, String>(y.shaped(shape.target_dims(Direction::Forward).into()))
        };
        // Its product is tuned first: a routine that fails in there would count against it.
        let prepare = |_: &String, problem @ (x, weight, shape): &Problem| {
            patches::forward(x, weight, *shape);
            problem.clone()
        };
        let all =
            TunableSet::<_, Problem, _>::new(key, prepare).with(Tunable::new("patches", explicit));
        ROUTINES.into_iter().fold(all, |all, (algorithm, tile_kind)| {
            let implicit = move |problem: Problem| {
                let strategy = Strategy::Inferred { algorithm, tile_kind };
                match problem.2.is_flat() {
                    true => launch::<2>(&strategy, problem),
                    false => launch::<3>(&strategy, problem),
                }
            };
            all.with(Tunable::new(&format!("{algorithm:?} {tile_kind:?}"), implicit))
        })
    });
    Buffer::of(TUNER.execute(&id, &client, candidates, (x.clone(), weight.clone(), shape)))
}

/// Over the last `AXES` spatial axes.
fn launch<const AXES: usize>(
    strategy: &Strategy,
    (x, weight, shape): Problem,
) -> Result<CubeTensor, String> {
    let (element, window) = (x.element(), shape.window);
    let shaped = |values: Buffer, dims: [usize; 5]| {
        values.shaped([&dims[..1], &dims[4 - AXES..]].concat().into())
    };
    let spatial = |all: [usize; 3]| std::array::from_fn(|axis| all[axis + 3 - AXES]);
    let y = x.fresh(shape.samples * shape.output.values());
    let y = shaped(y, shape.target_dims(Direction::Forward));
    let [input, weight] =
        [(x, shape.target_dims(Direction::Transposed)), (weight, shape.weight_dims())]
            .map(|(values, dims)| InputBinding::new(shaped(values, dims).binding(), element));
    launch_ref::<AXES>(
        strategy,
        &y.client,
        ConvolutionInputs::Forward { input, weight, bias: None, out: y.clone().binding() },
        ConvolutionArgs {
            stride: spatial(window.stride),
            padding: spatial(window.padding),
            dilation: spatial(window.dilation),
        },
        MatmulElems::from_globals(&MatmulGlobalElems { lhs: element, rhs: element, out: element }),
    )
    .map_err(|refusal| format!("{refusal:?}"))?;
    Ok(y)
}
