//! The training thread. It takes up one order after another, and keeps its replica between them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use willis_proto::Assign;
use willis_proto::holding::Phase;

use crate::board::{Duty, Task};
use crate::generation::{Exit, take_part};
use crate::{Workplace, checkpoint};

/// A member that has no new order by then saves, since its coordinator may be gone.
const ORDER_PATIENCE: Duration = Duration::from_secs(2);
/// A member saves only if no checkpoint has come from those before it, each of which gets this long,
/// and the time for the state's size at a slow link's speed.
const RANK_PATIENCE: Duration = Duration::from_millis(500);
const SLOW_BYTES_PER_SECOND: f64 = 30e6;
/// For freeing the device.
const REST_ALLOWANCE: Duration = Duration::from_secs(120);
const SAVE_ALLOWANCE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
struct Unsaved {
    rank: u32,
    /// Whether all members stopped together, so that the leader has the same state.
    is_shared: bool,
}

pub fn start(workplace: Arc<Workplace>) -> anyhow::Result<()> {
    let runtime = Handle::current();
    rest(&workplace)?;
    std::thread::Builder::new().name("training".into()).spawn(move || {
        let (_runtime, _left) = (runtime.enter(), workplace.board.left.clone().drop_guard());
        follow_orders(&workplace);
    })?;
    Ok(())
}

fn follow_orders(workplace: &Workplace) {
    let board = &workplace.board;
    // Its place in the last generation, unless the state that it has from that is saved.
    let (mut unsaved, mut span) = (None, tracing::Span::none());
    loop {
        let duty = board.take(ORDER_PATIENCE);
        if let Some((Duty::Train(order), _)) = &duty {
            let run = order.run.clone().unwrap_or_default();
            span = tracing::error_span!(
                "gang",
                study = run.study,
                run = run.run,
                generation = order.generation,
                rank = order.rank
            );
        }
        let _span = span.enter();
        match duty {
            Some((Duty::Train(order), stop)) => unsaved = train(workplace, &order, &stop),
            Some((Duty::Release { save: wanted }, _)) => {
                save(workplace, unsaved.take().filter(|_| wanted), &CancellationToken::new());
                board.set_replica(None);
            }
            Some((Duty::Leave { inherits }, stop)) => {
                return save(
                    workplace,
                    unsaved.filter(|own| inherits || own.rank == 0 || !own.is_shared),
                    &stop,
                );
            }
            None if save_until_ordered(workplace, unsaved) => unsaved = None,
            None => {}
        }
        if board.replica().is_none()
            && (board.is_saving() || board.heartbeat(0).holding.is_none())
            && let Err(error) = rest(workplace)
        {
            tracing::error!("cannot inspect the device: {error:#}");
            board.set_idle(0);
        }
    }
}

/// Frees the device, and looks how much of it the next run can have.
fn rest(Workplace { options, board, .. }: &Workplace) -> anyhow::Result<()> {
    board.begin(Task::Computing(REST_ALLOWANCE));
    options.compute.on_every_thread(options.release_memory);
    options.compute.forget_peak_memory();
    let free = options.compute.inspect();
    board.begin(Task::Waiting);
    board.set_idle(
        (free?.1 + options.compute.held_bytes()).min(options.memory_bytes.unwrap_or(u64::MAX)),
    );
    Ok(())
}

/// Takes part in one generation, and reports how that ended.
fn train(workplace: &Workplace, order: &Assign, stop: &CancellationToken) -> Option<Unsaved> {
    let board = &workplace.board;
    let outcome = catch_unwind(AssertUnwindSafe(|| take_part(workplace, order, stop)))
        .unwrap_or_else(|panic| {
            let message = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(panic.downcast_ref().copied());
            Err(anyhow::anyhow!("it panicked: {}", message.unwrap_or_default()).into())
        });
    board.begin(Task::Waiting);
    board.set_step_due(None);
    let (phase, reason, suspect) = match &outcome {
        Ok(_) => (Phase::Trained, String::new(), None),
        Err(Exit::Yielded | Exit::Stopped) => {
            (Phase::Waiting, "a member has a new order".into(), None)
        }
        Err(Exit::Broken(broken)) => (Phase::Waiting, broken.to_string(), broken.unreachable),
        Err(Exit::Diverged { step, suspect }) => {
            (Phase::Diverged, format!("the replicas differ after step {step}"), *suspect)
        }
        Err(Exit::Unfit(error)) => (Phase::Unfit, format!("{error:#}"), None),
        Err(Exit::OutOfMemory(reason)) => (Phase::OutOfMemory, reason.clone(), None),
        Err(Exit::Failed(reason)) => (Phase::Failed, reason.clone(), None),
    };
    tracing::debug!("the generation has ended: {phase:?} {reason}");
    let is_sound = !matches!(phase, Phase::Diverged | Phase::Failed);
    let is_shared = matches!(outcome, Ok(_) | Err(Exit::Yielded));
    if !is_sound {
        board.set_replica(None);
    }
    board.report(|holding| {
        holding.set_phase(phase);
        holding.step = holding.step.filter(|_| is_sound);
        (holding.reason, holding.suspect) = (reason, suspect.map(|rank| rank as u32));
        holding.trained_json = outcome.ok().flatten();
    });
    is_sound.then_some(Unsaved { rank: order.rank, is_shared })
}

/// Whether it got to the end. An order must not wait for a store that is out of reach.
fn save_until_ordered(workplace: &Workplace, unsaved: Option<Unsaved>) -> bool {
    let stop = workplace.board.stop();
    save(workplace, unsaved, &stop);
    !stop.is_cancelled()
}

fn save(
    Workplace { board, store, .. }: &Workplace,
    unsaved: Option<Unsaved>,
    stop: &CancellationToken,
) {
    let (Some(replica), Some(Unsaved { rank, .. })) = (board.replica(), unsaved) else { return };
    // The weights, and at most two moments and the best weights.
    let bytes = 4 * 4 * replica.network.parameters().value_count();
    let patience =
        rank * (RANK_PATIENCE + Duration::from_secs_f64(bytes as f64 / SLOW_BYTES_PER_SECOND));
    board.begin(Task::Storing(SAVE_ALLOWANCE));
    let saving = stop.run_until_cancelled(checkpoint::save_unless_saved(store, replica, patience));
    if let Some(Err(error)) = Handle::current().block_on(saving) {
        tracing::error!("cannot save: {error:#}");
    }
    board.begin(Task::Waiting);
}
