//! Every tuned operation against its plain definition, in value and gradients, with each
//! instruction set that this processor has.

use burn::tensor::{Device, Tensor, TensorData};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use pulp::Arch;
use willis_kernels::{Kernels, Rule, Update, Window};
use willis_random::Key;

fn tuned() -> Vec<Kernels> {
    let mut all = vec![Arch::new(), Arch::Scalar];
    #[cfg(target_arch = "x86_64")]
    all.extend(pulp::x86::V3::try_new().map(Arch::V3));
    all.into_iter().map(Kernels::Cpu).collect()
}

fn random<const D: usize>(name: &str, dims: [usize; D]) -> Tensor<D> {
    let mut stream = Key::new(0).named(name).stream();
    let values: Vec<f32> = (0..dims.iter().product()).map(|_: usize| stream.normal()).collect();
    Tensor::from_data(TensorData::new(values, dims), &Device::flex())
}

fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.try_into_vec_as().unwrap()
}

/// An operation's output and the gradients of its three inputs.
fn differentiate<const A: usize, const B: usize>(
    (x, a, b): (Tensor<A>, Tensor<B>, Tensor<1>),
    operation: impl Fn(Tensor<A>, Tensor<B>, Tensor<1>) -> Tensor<A>,
) -> Vec<Vec<f32>> {
    let untracked = operation(x.clone(), a.clone(), b.clone());
    let (x, a, b) =
        (x.autodiff().require_grad(), a.autodiff().require_grad(), b.autodiff().require_grad());
    let y = operation(x.clone(), a.clone(), b.clone());
    let probe = random("probe", y.dims()).autodiff();
    let gradients = (y.clone() * probe).flatten::<1>(0, A - 1).sum_dim(0).backward();
    vec![
        y.dims().map(|side| side as f32).into(),
        values(untracked),
        values(y),
        values(x.grad(&gradients).unwrap()),
        values(a.grad(&gradients).unwrap()),
        values(b.grad(&gradients).unwrap()),
    ]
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

fn check(results: impl Fn(Kernels) -> Vec<Vec<f32>>) {
    let expected = results(Kernels::Plain);
    for kernels in tuned() {
        assert_close(&results(kernels), &expected, kernels);
    }
}

fn convolution<const D: usize>(
    kernels: Kernels,
    x: [usize; D],
    weight: [usize; D],
    window: Window,
) -> Vec<Vec<f32>> {
    let inputs = (random("x", x), random("weight", weight), random("bias", [weight[0]]));
    differentiate(inputs, |x, weight, bias| kernels.conv(x, weight, Some(bias), window))
}

fn transposed<const D: usize>(
    kernels: Kernels,
    x: [usize; D],
    weight: [usize; D],
    window: Window,
) -> Vec<Vec<f32>> {
    let inputs = (random("x", x), random("weight", weight), random("bias", [weight[D - 1]]));
    differentiate(inputs, |x, weight, bias| kernels.conv_transposed(x, weight, Some(bias), window))
}

fn norm(kernels: Kernels, x: Tensor<4>) -> Vec<Vec<f32>> {
    let channels = [x.dims()[3]];
    let inputs = (x, random("scale", channels), random("shift", channels));
    differentiate(inputs, |x, scale, shift| kernels.instance_norm_leaky(x, scale, shift, 0.01))
}

/// Counts below, at and between the widths of vectors and panels.
fn channels() -> impl Strategy<Value = usize> {
    prop::sample::select(vec![1, 2, 3, 7, 16, 17, 32, 48, 64, 70])
}

/// Kernel, stride, padding and dilation along one axis.
fn axis() -> impl Strategy<Value = [usize; 4]> {
    (1usize..4, 1usize..4, 0usize..3, 1usize..3).prop_map(|(k, s, p, d)| [k, s, p.min(k - 1), d])
}

fn window<const N: usize>(axes: [[usize; 4]; N]) -> Window {
    Window::new(axes.map(|axis| axis[1]), axes.map(|axis| axis[2]))
        .dilated(axes.map(|axis| axis[3]))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn convolutions_2d(
        (n, h, w) in (1usize..4, 5usize..14, 5usize..14),
        (a, b) in (channels(), channels()),
        axes in [axis(), axis()],
    ) {
        let (weight, window) = ([b, axes[0][0], axes[1][0], a], window(axes));
        check(|kernels| convolution(kernels, [n, h, w, a], weight, window));
        check(|kernels| transposed(kernels, [n, h, w, b], weight, window));
    }

    #[test]
    fn convolutions_3d(
        (n, d, h, w) in (1usize..3, 5usize..7, 5usize..7, 5usize..8),
        (a, b) in (1usize..6, 1usize..20),
        axes in [axis(), axis(), axis()],
    ) {
        let (weight, window) = ([b, axes[0][0], axes[1][0], axes[2][0], a], window(axes));
        check(|kernels| convolution(kernels, [n, d, h, w, a], weight, window));
        check(|kernels| transposed(kernels, [n, d, h, w, b], weight, window));
    }

    #[test]
    fn instance_norm((n, h, w) in (1usize..4, 2usize..30, 2usize..30), c in channels()) {
        check(|kernels| norm(kernels, random("x", [n, h, w, c]) * 3.0 + 1.0));
    }
}

#[test]
fn convolutions_large_enough_for_several_passes_and_splits() {
    let same = Window::new([1, 1], [1, 1]);
    check(|kernels| convolution(kernels, [1, 6, 5, 330], [192, 3, 3, 330], same));
    check(|kernels| convolution(kernels, [2, 61, 47, 8], [20, 3, 3, 8], same));
}

#[test]
fn strided_inputs_are_read_in_their_logical_order() {
    let view = || random("x", [2, 9, 6, 7]).permute([0, 2, 3, 1]).narrow(3, 1, 5);
    check(|kernels| norm(kernels, view()));
    check(|kernels| {
        let inputs =
            (view(), random("weight", [4, 5, 3, 3]).permute([0, 2, 3, 1]), random("bias", [4]));
        differentiate(inputs, |x, w, b| kernels.conv(x, w, Some(b), Window::new([2, 1], [1, 1])))
    });
}

#[test]
fn a_large_mean_does_not_swamp_the_variance() {
    // Multiples of 1/8 stay exact beside 4096.
    let x = (random("x", [1, 40, 40, 3]) * 8.0).round() / 8.0;
    for kernels in tuned() {
        let (shifted, centred) = (norm(kernels, x.clone() + 4096.0), norm(kernels, x.clone()));
        assert!(shifted[2].iter().zip(&centred[2]).all(|(a, b)| (a - b).abs() < 1e-3));
    }
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let on_threads = |threads| {
        let kernels = Kernels::for_device(&Device::flex().autodiff());
        assert!(matches!(kernels, Kernels::Cpu(_)));
        rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| {
            let window = Window::new([1, 1], [1, 1]);
            let convolved = convolution(kernels, [3, 64, 48, 16], [32, 3, 3, 16], window);
            (convolved, norm(kernels, random("x", [3, 64, 48, 16])))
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
            let long =
                |pair: [f32; 2]| Tensor::<1>::from_data(&pair.repeat(20_001)[..], &Device::flex());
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
