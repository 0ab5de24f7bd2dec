//! Every tuned operation against its plain definition, in value and gradients, with each
//! instruction set that this processor has. With the `wgpu` feature, the GPU kernels are tested
//! instead, on a software device.

use std::cell::Cell;

use burn::tensor::{Device, Tensor, TensorData};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use willis_kernels::{
    Activation, Kernels, Map, Rearrangement, Rule, ScoreBias, Update, Window, points,
};
use willis_random::Key;

/// Compiling a GPU kernel for each size takes far longer than running it.
const CASES: u32 = if cfg!(feature = "wgpu") { 8 } else { 60 };

thread_local! {
    /// Those that [`check`] is trying.
    static KERNELS: Cell<Kernels> = const { Cell::new(Kernels::Plain) };
}

fn device() -> Device {
    match KERNELS.get() {
        #[cfg(feature = "wgpu")]
        Kernels::Gpu => Device::wgpu(burn::tensor::DeviceKind::Cpu),
        _ => Device::flex(),
    }
}

/// On the device of those kernels.
fn moved(map: Map) -> Map {
    if map.device() == device() { map } else { Map::from_data(map.into_data(), &device()) }
}

fn with<T>(kernels: Kernels, work: impl FnOnce() -> T) -> T {
    KERNELS.set(kernels);
    let outcome = work();
    KERNELS.set(Kernels::Plain);
    outcome
}

#[cfg(feature = "wgpu")]
fn tuned() -> Vec<Kernels> {
    vec![Kernels::Gpu]
}

#[cfg(not(feature = "wgpu"))]
fn tuned() -> Vec<Kernels> {
    use pulp::Arch;
    let mut all = vec![Arch::new(), Arch::Scalar];
    #[cfg(target_arch = "x86_64")]
    all.extend(pulp::x86::V3::try_new().map(Arch::V3));
    all.into_iter().map(Kernels::Cpu).collect()
}

fn random(name: &str, dims: [usize; 5]) -> Map {
    let mut stream = Key::new(0).named(name).stream();
    let values: Vec<f32> = (0..dims.iter().product()).map(|_: usize| stream.normal()).collect();
    Tensor::from_data(TensorData::new(values, dims), &device())
}

fn vector(name: &str, len: usize) -> Map {
    random(name, [1, 1, 1, 1, len])
}

fn flat(tensor: Map) -> Tensor<1> {
    tensor.flatten(0, 4)
}

fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.try_into_vec_as().unwrap()
}

type Results = Vec<Vec<f32>>;

/// An operation's shape, its output without and with autodiff, and the gradients of its inputs.
fn differentiate<const N: usize>(inputs: [Map; N], operation: impl Fn([Map; N]) -> Map) -> Results {
    let inputs = inputs.map(moved);
    let untracked = operation(inputs.clone());
    let inputs = inputs.map(|input| input.autodiff().require_grad());
    let y = operation(inputs.clone());
    let gradients = flat(y.clone() * random("probe", y.dims()).autodiff()).sum_dim(0).backward();
    let mut results = vec![y.dims().map(|side| side as f32).into(), values(untracked), values(y)];
    results.extend(inputs.map(|input| values(input.grad(&gradients).unwrap())));
    results
}

fn assert_close(found: &[Vec<f32>], expected: &[Vec<f32>], context: Kernels) {
    assert_eq!(found.len(), expected.len());
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert_eq!(found.len(), expected.len());
        let limit = 2e-5 * expected.iter().fold(1.0, |largest, v| v.abs().max(largest));
        for (a, b) in found.iter().zip(expected) {
            assert!((a - b).abs() <= limit, "{context:?}, result {index}: {a} is not {b}");
        }
    }
}

fn check(results: impl Fn(Kernels) -> Results) {
    let expected = results(Kernels::Plain);
    for kernels in tuned() {
        assert_close(&with(kernels, || results(kernels)), &expected, kernels);
    }
}

type Convolve = fn(Kernels, Map, Tensor<5>, Option<Tensor<1>>, Window) -> Map;

fn convolution(
    kernels: Kernels,
    kind: Convolve,
    [x, weight]: [[usize; 5]; 2],
    outputs: usize,
    window: Window,
) -> Results {
    let inputs = [random("x", x), random("weight", weight), vector("bias", outputs)];
    differentiate(inputs, |[x, weight, bias]| kind(kernels, x, weight, Some(flat(bias)), window))
}

fn norm(kernels: Kernels, x: Map, group: usize) -> Results {
    let inputs = [vector("scale", x.dims()[4]), vector("shift", x.dims()[4]), moved(x)];
    let apply =
        |[scale, shift, x]: [Map; 3]| kernels.normalise(x, [flat(scale), flat(shift)], group, 0.01);
    let moments = apply(inputs.clone()).1;
    [
        differentiate(inputs, |inputs| apply(inputs).0),
        vec![values(moments.mean), values(moments.variance)],
    ]
    .concat()
}

fn attention(
    kernels: Kernels,
    [groups, queries, keys, heads, features]: [usize; 5],
    biased: bool,
) -> Results {
    let tokens = |name, count| random(name, [1, groups, count, heads, features]);
    let (q, k, v) = (tokens("q", queries), tokens("k", keys), tokens("v", keys));
    let attend = |inputs: [Map; 3], bias| {
        kernels.attention(inputs.map(|t| t.squeeze_dim(0)), bias).unsqueeze()
    };
    if !biased {
        return differentiate([q, k, v], |inputs| attend(inputs, ScoreBias::default()));
    }
    // Two windows, of which the first has a single region.
    let regions = (0..2 * keys).map(|token| (token / keys * token % 3) as u8).collect::<Vec<_>>();
    differentiate([q, k, v, random("table", [1, 1, heads, queries, keys])], |[q, k, v, table]| {
        attend(
            [q, k, v],
            ScoreBias { table: Some(table.flatten(0, 2)), regions: Some(regions.clone().into()) },
        )
    })
}

/// Counts below, at and between the widths of vectors and panels.
fn channels() -> impl Strategy<Value = usize> {
    prop::sample::select(vec![1, 2, 3, 7, 16, 17, 32, 48, 64, 70])
}

/// Kernel, stride, padding and dilation along one axis.
fn axis() -> impl Strategy<Value = [usize; 4]> {
    (1usize..4, 1usize..4, 0usize..3, 1usize..3).prop_map(|(k, s, p, d)| [k, s, p.min(k - 1), d])
}

const FLAT: [usize; 4] = [1, 1, 0, 1];

fn window(axes: [[usize; 4]; 3]) -> Window {
    Window {
        dilation: axes.map(|axis| axis[3]),
        ..Window::new(axes.map(|axis| axis[1]), axes.map(|axis| axis[2]))
    }
}

fn check_convolutions([n, d, h, w]: [usize; 4], [a, b]: [usize; 2], axes: [[usize; 4]; 3]) {
    let (weight, window) =
        (|outputs, inputs| [outputs, axes[0][0], axes[1][0], axes[2][0], inputs], window(axes));
    check(|kernels| {
        convolution(kernels, Kernels::conv, [[n, d, h, w, a], weight(b, a)], b, window)
    });
    check(|kernels| {
        convolution(kernels, Kernels::conv_transposed, [[n, d, h, w, b], weight(b, a)], a, window)
    });
    check(|kernels| {
        convolution(kernels, Kernels::depthwise, [[n, d, h, w, a], weight(a, 1)], a, window)
    });
}

proptest! {
    #![proptest_config(ProptestConfig { cases: CASES, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn convolutions_2d(
        (n, h, w) in (1usize..4, 5usize..14, 5usize..14),
        widths in [channels(), channels()],
        [rows, columns] in [axis(), axis()],
    ) {
        check_convolutions([n, 1, h, w], widths, [FLAT, rows, columns]);
    }

    #[test]
    fn convolutions_3d(
        size in [1usize..3, 5usize..7, 5usize..7, 5usize..8],
        widths in [1usize..6, 1usize..20],
        axes in [axis(), axis(), axis()],
    ) {
        check_convolutions(size, widths, axes);
    }

    /// These shapes go through Winograd's transform.
    #[test]
    #[cfg(not(feature = "wgpu"))]
    fn wide_3x3_convolutions(
        (n, h, w) in (1usize..3, 13usize..19, 9usize..22),
        widths in prop::array::uniform2(prop::sample::select(vec![16, 32, 48, 64])),
        depth in 1usize..4,
    ) {
        check_convolutions([n, depth, h, w], widths, [if depth == 1 { FLAT } else { SAME[1] }, SAME[1], SAME[2]]);
    }

    #[test]
    fn deformable((n, h, w) in (1usize..3, 2usize..8, 2usize..8), c in channels(), dilation in 1usize..4) {
        let axis = [3, 1, dilation, dilation];
        // Offsets reach beyond the map.
        let inputs = [random("x", [n, 1, h, w, c]), random("offsets", [n, 1, h, w, 18]) * 2.0, random("w", [c, 1, 3, 3, 1])];
        check(|kernels| {
            differentiate(inputs.clone(), |[x, offsets, w]| kernels.deformable_depthwise(x, offsets, w, window([FLAT, axis, axis])))
        });
    }

    #[test]
    fn instance_and_batch_norm((n, h, w) in (1usize..6, 2usize..30, 2usize..30), c in channels(), group in 1usize..5) {
        check(|kernels| norm(kernels, random("x", [n, 1, h, w, c]) * 3.0 + 1.0, group));
    }

    #[test]
    fn operations_on_rows(pixels in 1usize..700, c in channels()) {
        let x = random("x", [2, 1, 1, pixels, c]) * 4.0 + 1.0;
        check(|kernels| differentiate([x.clone()], |[x]| kernels.softmax(x.flatten(0, 2)).unsqueeze()));
        for function in [Activation::Relu, Activation::Gelu, Activation::Silu] {
            check(|kernels| differentiate([x.clone()], |[x]| kernels.activate(x, function)));
        }
        check(|kernels| {
            let inputs = [x.clone(), vector("scale", c), vector("shift", c)];
            differentiate(inputs, |[x, scale, shift]| kernels.layer_norm(x, [flat(scale), flat(shift)], 0.1))
        });
    }

    #[test]
    fn attention_with_and_without_bias(groups in 1usize..12, tokens in [1usize..40, 1usize..40], heads in 1usize..4, c in channels()) {
        check(|kernels| attention(kernels, [groups, tokens[0], tokens[1], heads, c], false));
        check(|kernels| attention(kernels, [2 * groups, tokens[0], tokens[0], heads, c], true));
    }

    // A GPU's forms of these are in the self-check.
    #[test]
    #[cfg(not(feature = "wgpu"))]
    fn averaging_scaling_and_joining_channels(samples in 1usize..4, side in 1usize..50, c in [channels(), channels()]) {
        let map = |name, channels| random(name, [samples, 1, side, side + 1, channels]);
        check(|kernels| differentiate([map("x", c[0])], |[x]| kernels.channel_means(x)));
        check(|kernels| differentiate([map("x", c[0]), map("y", c[1])], |maps| kernels.beside(maps)));
        for count in [1, samples] {
            let inputs = || [map("x", c[0]), random("factors", [count, 1, 1, 1, c[0]])];
            check(|kernels| differentiate(inputs(), |[x, factors]| kernels.scale_channels(x, factors)));
        }
    }

    #[test]
    fn moving_and_choosing_pixels(from in [1usize..4, 1usize..9, 1usize..9], run in 1usize..9, c in channels()) {
        let to = [2, 3, 4 * run];
        // Repeats, omissions and padding.
        let plan = Rearrangement::new(from, to, points(to).map(|[d, h, w]| [d, h / 2, (w * 5 + h) % 7]));
        let map = |[d, h, w]: [usize; 3]| [random("x", [2, d, h, w, c])];
        check(|kernels| differentiate(map(from), |[x]| kernels.rearrange(x, &plan)));
        check(|kernels| differentiate(map(to), |[x]| kernels.max_of_runs(x, run)));
    }
}

const SAME: [[usize; 4]; 3] = [FLAT, [3, 1, 1, 1], [3, 1, 1, 1]];

#[test]
#[cfg(not(feature = "wgpu"))]
fn inputs_large_enough_for_several_passes_blocks_and_splits() {
    check_convolutions([1, 1, 6, 5], [330, 192], SAME);
    check_convolutions([2, 1, 61, 47], [8, 20], SAME);
    check_convolutions([1, 1, 29, 30], [224, 96], SAME);
    check_convolutions([3, 1, 61, 47], [16, 32], SAME);
    check_convolutions([2, 1, 31, 29], [350, 550], [FLAT; 3]);
    check_convolutions([2, 1, 41, 43], [70, 100], [FLAT, [3, 2, 1, 1], [3, 1, 2, 2]]);
    check(|kernels| attention(kernels, [1, 100, 2100, 2, 8], false));
    check(|kernels| attention(kernels, [2, 450, 450, 1, 40], true));
    check(|kernels| attention(kernels, [2, 343, 343, 2, 4], true));
}

#[test]
fn strides_beyond_the_kernel_and_kernels_that_tile() {
    check_convolutions([2, 5, 6, 7], [3, 4], [[1, 2, 0, 1], [1, 2, 0, 1], [1, 3, 0, 1]]);
    check_convolutions([2, 5, 6, 7], [3, 4], [[1, 1, 0, 1], [2, 2, 0, 1], [3, 3, 0, 1]]);
    check_convolutions([2, 4, 6, 6], [3, 4], [[2, 2, 0, 1]; 3]);
}

#[test]
fn a_volume_whose_patches_a_gpu_makes_in_stretches() {
    for (depth, stride) in [(11, 1), (21, 2)] {
        let (sizes, window) =
            ([[2, depth, 41, 39, 2], [3, 3, 3, 3, 2]], Window::new([stride, 1, 1], [1; 3]));
        check(|kernels| convolution(kernels, Kernels::conv, sizes, 3, window));
    }
}

/// A GPU's threads share such rows through shared memory, and each holds several vectors of them.
#[test]
fn long_rows() {
    for len in [392, 4200] {
        let inputs = [random("x", [1, 1, 1, 5, len]), vector("scale", len), vector("shift", len)];
        check(|kernels| {
            differentiate(inputs.clone(), |[x, scale, shift]| {
                let x = kernels.layer_norm(x, [flat(scale), flat(shift)], 0.1);
                kernels.softmax(x.flatten(0, 2)).unsqueeze() * 10.0
            })
        });
    }
}

#[test]
fn splitting_and_joining_keep_every_value_in_its_place() {
    let lens = Vec::from_iter((1..60).map(|part| part * part % 37 + 1));
    check(|kernels| {
        let parts = kernels.split(flat(vector("x", 2000)), &lens);
        let joined = kernels.join(parts.iter().rev().cloned().collect());
        parts.into_iter().chain([joined]).map(values).collect()
    });
}

/// A GPU's thread then has all of a pixel's channels, and divides by 1.
#[test]
fn channels_that_fill_one_vector() {
    check_convolutions([2, 1, 7, 5], [8, 8], [FLAT, [3, 2, 1, 1], SAME[2]]);
}

#[test]
fn wide_attention_whose_scores_a_gpu_makes_in_parts() {
    check(|kernels| attention(kernels, [6, 120, 120, 1, 72], true));
}

#[test]
#[cfg(not(feature = "wgpu"))]
fn attention_whose_queries_a_processor_splits_among_threads() {
    check(|kernels| attention(kernels, [1, 3200, 70, 2, 40], false));
}

#[test]
fn a_map_of_one_pixel() {
    check_convolutions([2, 1, 1, 1], [8, 3], SAME);
}

#[test]
fn padding_may_differ_between_the_sides() {
    let window = Window { padding_after: [0, 1, 1], ..Window::new([1, 2, 2], [0, 0, 1]) };
    check(|kernels| {
        convolution(kernels, Kernels::conv, [[2, 1, 6, 7, 3], [5, 1, 3, 3, 3]], 5, window)
    });
    let unstrided = Window { stride: [1; 3], ..window };
    check(|kernels| {
        convolution(kernels, Kernels::conv, [[2, 1, 6, 7, 3], [5, 1, 2, 3, 3]], 5, unstrided)
    });
    check(|kernels| {
        convolution(kernels, Kernels::depthwise, [[2, 1, 6, 7, 3], [3, 1, 3, 3, 1]], 3, window)
    });
}

#[test]
fn strided_inputs_are_read_in_their_logical_order() {
    let view = || random("x", [2, 9, 1, 6, 7]).movedim(1, 4).narrow(4, 1, 5);
    check(|kernels| norm(kernels, view(), 1));
    let inputs = || [view(), random("weight", [4, 5, 1, 3, 3]).movedim(1, 4)];
    check(|kernels| differentiate(inputs(), |[x, w]| kernels.conv(x, w, None, window(SAME))));
}

#[test]
fn a_large_mean_does_not_swamp_the_variance() {
    // Multiples of 1/8 stay exact beside 4096.
    let x = (random("x", [1, 1, 40, 40, 3]) * 8.0).round() / 8.0;
    for kernels in tuned() {
        let (shifted, centred) =
            with(kernels, || (norm(kernels, x.clone() + 4096.0, 1), norm(kernels, x.clone(), 1)));
        assert!(shifted[2].iter().zip(&centred[2]).all(|(a, b)| (a - b).abs() < 1e-3));
    }
}

#[test]
#[cfg(not(feature = "wgpu"))]
fn the_number_of_threads_changes_no_bit() {
    let on_threads = |threads| {
        let kernels = Kernels::for_device(&Device::flex().autodiff());
        assert!(matches!(kernels, Kernels::Cpu(_)));
        rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| {
            let x = [3, 1, 64, 48, 16];
            [
                convolution(kernels, Kernels::conv, [x, [32, 1, 3, 3, 16]], 32, window(SAME)),
                convolution(kernels, Kernels::depthwise, [x, [16, 1, 3, 3, 1]], 16, window(SAME)),
                convolution(
                    kernels,
                    Kernels::conv,
                    [x, [330, 1, 1, 1, 16]],
                    330,
                    window([FLAT; 3]),
                ),
                norm(kernels, random("x", x), 2),
                attention(kernels, [40, 49, 49, 3, 8], true),
            ]
        })
    };
    assert!(on_threads(1) == on_threads(3));
}

#[test]
fn optimisers_match_pytorch() {
    // w = torch.tensor([1., -2.]); o = OPTIMISER([w], lr=0.1, weight_decay=0.01, momentum 0.9)
    // for g in [1., 4.], [-3., 0.5], [2., 2.]: w.grad = 0.5 * torch.tensor(g); o.step()
    for (rule, expected) in [
        (Rule::Sgd, [1.043935, -2.677505]),
        (Rule::Nesterov, [1.036488, -2.927331]),
        (Rule::AdamW, [0.944694, -2.250291]),
    ] {
        for kernels in [Kernels::Plain].into_iter().chain(tuned()) {
            // Repeated, to span several tasks.
            let long = |pair: [f32; 2]| {
                Tensor::<1>::from_data(&pair.repeat(20_001)[..], &with(kernels, device))
            };
            let (mut weights, mut moments) = (long([1., -2.]), vec![long([0.; 2]); rule.moments()]);
            for (step, gradient) in (0..).zip([[1., 4.], [-3., 0.5], [2., 2.]]) {
                let update = Update {
                    rule,
                    step,
                    rate: 0.1,
                    momentum: 0.9,
                    weight_decay: 0.01,
                    gradient_scale: 0.5,
                };
                (weights, moments) = kernels.update(update, weights, moments, long(gradient));
            }
            assert_close(&[values(weights)], &[values(long(expected))], kernels);
        }
    }
}
