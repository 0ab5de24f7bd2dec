//! Keeping the pool's threads awake through a pass.
//!
//! A pass is thousands of short parallel loops. Between them Rayon's threads would fall asleep, and
//! on a busy host a virtual machine waits long to get a halted core back.

use std::sync::{Barrier, Mutex, TryLockError};

/// Runs `pass` on the pool's first thread, while the others look for its work without sleeping.
pub fn run<T: Send>(pass: impl FnOnce() -> T + Send) -> T {
    // Locked while it runs, and released by a panic too.
    let pass = Mutex::new(Some(pass));
    // A thread that began to wait for the pass from within a part of it would wait for ever.
    let ready = Barrier::new(rayon::current_num_threads());
    let outcomes = rayon::broadcast(|thread| {
        let own = (thread.index() == 0).then(|| pass.lock().expect("this is its first use"));
        ready.wait();
        if let Some(mut own) = own {
            return own.take().map(|pass| pass());
        }
        while matches!(pass.try_lock(), Err(TryLockError::WouldBlock)) {
            if rayon::yield_now() == Some(rayon::Yield::Idle) {
                std::thread::yield_now();
            }
        }
        None
    });
    outcomes.into_iter().flatten().next().expect("the first thread has run it")
}

#[cfg(test)]
mod tests {
    use rayon::prelude::*;

    use super::run;

    fn nested_sum() -> u32 {
        (0..20).into_par_iter().map(|_| (0..100u32).into_par_iter().sum::<u32>()).sum()
    }

    #[test]
    fn passes_may_run_at_once_and_beside_other_work() {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(4).build().unwrap();
        std::thread::scope(|scope| {
            for work in [|| run(nested_sum), || run(nested_sum), || run(nested_sum), nested_sum] {
                let pool = &pool;
                scope.spawn(move || (0..300).for_each(|_| assert_eq!(pool.install(work), 99_000)));
            }
        });
    }

    #[test]
    fn a_panic_reaches_the_caller_and_frees_the_threads() {
        assert!(std::panic::catch_unwind(|| run(|| panic!("in a pass"))).is_err());
        assert_eq!(run(nested_sum), 99_000);
    }
}
