//! Our side of NCCL, against the stand-in of `nccl.cpp`, which `.ci/gpu-kernels` builds and puts on the
//! path of libraries.

#![expect(unsafe_code, reason = "the stand-in's GPU memory is the host's")]

mod gang;

use half::bf16;
use tokio_util::sync::CancellationToken;
use willis_collective::{Broken, Collective, GpuValues, Wire, add_nccl};

use self::gang::in_gang;

const SOUND: usize = 0;
const REFUSES_TO_CONNECT: usize = 1;
const ADDS_WRONGLY: usize = 2;
const FAILS_AFTER_TRIAL: usize = 3;

/// What each of three members returns. The second has a GPU of this kind.
fn with_gpus<T: Send>(
    second: usize,
    stop: &CancellationToken,
    work: impl Fn(usize, &mut dyn Collective) -> T + Sync,
) -> Vec<T> {
    let outcomes = in_gang(3, stop, |rank, ring| {
        work(rank, &mut *add_nccl(ring, if rank == 1 { second } else { SOUND }).unwrap())
    });
    // SAFETY: that is its type.
    let living = unsafe {
        cudarc::nccl::sys::culib().get::<extern "C" fn() -> i32>(b"living_communicators").unwrap()()
    };
    assert_eq!(living, 0);
    outcomes
}

fn sum<T>(gang: &mut dyn Collective, mut values: Vec<T>, wire: Wire) -> Result<Vec<T>, Broken> {
    // SAFETY: the callers' types fit `wire`.
    let on_gpu = unsafe { GpuValues::new(values.as_mut_ptr() as u64, values.len(), wire) };
    gang.between_gpus().unwrap().all_reduce_on_gpu(on_gpu).map(|()| values)
}

/// One test, since the stand-in counts the communicators of the whole process.
#[test]
fn nccl() {
    members_sum_on_their_gpus();
    all_keep_to_the_ring_if_one_cannot_use_nccl();
    a_member_that_is_gone_or_hangs_keeps_nobody_waiting();
    no_sum_counts_if_a_member_has_aborted_it();
}

fn members_sum_on_their_gpus() {
    let sums = with_gpus(SOUND, &Default::default(), |rank, gang| {
        let own = vec![rank as f32, 0.5];
        let rounded = sum(gang, own.iter().copied().map(bf16::from_f32).collect(), Wire::Bf16);
        [sum(gang, own, Wire::F32).unwrap(), rounded.unwrap().into_iter().map(f32::from).collect()]
    });
    assert_eq!(sums, [[[3.0, 1.5]; 2]; 3]);
}

fn all_keep_to_the_ring_if_one_cannot_use_nccl() {
    for gpu in [REFUSES_TO_CONNECT, ADDS_WRONGLY] {
        let outcomes = with_gpus(gpu, &Default::default(), |_, gang| {
            let mut values = [1.0];
            gang.all_reduce(&mut values, Wire::F32).unwrap();
            (gang.between_gpus().is_some(), values)
        });
        assert_eq!(outcomes, [(false, [3.0]); 3]);
    }
}

fn a_member_that_is_gone_or_hangs_keeps_nobody_waiting() {
    for hangs in [false, true] {
        let (stop, linked, done) =
            (CancellationToken::new(), std::sync::Barrier::new(3), std::sync::Barrier::new(3));
        let failed = with_gpus(SOUND, &stop, |rank, gang| {
            linked.wait();
            if hangs && rank == 1 {
                stop.cancel();
            }
            let has_failed = rank == 1 || sum(gang, vec![1f32], Wire::F32).is_err();
            if hangs {
                done.wait();
            }
            has_failed
        });
        assert_eq!(failed, [true; 3]);
    }
}

fn no_sum_counts_if_a_member_has_aborted_it() {
    let outcomes = with_gpus(FAILS_AFTER_TRIAL, &Default::default(), |_, gang| {
        sum(gang, vec![1f32], Wire::F32).unwrap_err().to_string()
    });
    assert!(outcomes[1].contains("as the test wanted"), "{outcomes:?}");
}
