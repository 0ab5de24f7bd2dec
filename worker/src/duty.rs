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
/// How long a member looks for the leader's checkpoint before it saves its own.
const LEADER_PATIENCE: Duration = Duration::from_secs(5);
/// The same for each rank, if the gang broke, as then the leader may be what was lost.
const RANK_PATIENCE: Duration = Duration::from_millis(300);
const SAVE_ALLOWANCE: Duration = Duration::from_secs(600);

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
    // Of the last generation: how long to leave saving to others, unless that is done.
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
            Some((Duty::Leave, stop)) => {
                return save(workplace, unsaved.filter(|&own| own < LEADER_PATIENCE), &stop);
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
    (options.release_memory)();
    options.compute.forget_peak_memory();
    let available = options.compute.inspect()?.1 + options.compute.held_bytes();
    board.set_idle(available.min(options.memory_bytes.unwrap_or(u64::MAX)));
    Ok(())
}

/// Takes part in one generation, and reports how that ended. Returns how long to leave saving to
/// others, if there is a state worth saving.
fn train(workplace: &Workplace, order: &Assign, stop: &CancellationToken) -> Option<Duration> {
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
    let after_leader = if order.rank == 0 { Duration::ZERO } else { LEADER_PATIENCE };
    let (phase, reason, suspect, patience) = match &outcome {
        Ok(_) => (Phase::Trained, String::new(), None, Some(after_leader)),
        Err(Exit::Yielded) => {
            (Phase::Waiting, "a member was called away".into(), None, Some(after_leader))
        }
        Err(Exit::Stopped) => {
            (Phase::Waiting, "it was stopped".into(), None, Some(RANK_PATIENCE * order.rank))
        }
        Err(Exit::Broken(broken)) => (
            Phase::Waiting,
            broken.to_string(),
            broken.unreachable,
            Some(RANK_PATIENCE * order.rank),
        ),
        Err(Exit::Diverged { step, suspect }) => {
            (Phase::Diverged, format!("the replicas differ after step {step}"), *suspect, None)
        }
        Err(Exit::Unfit(error)) => {
            (Phase::Unfit, format!("{error:#}"), None, Some(RANK_PATIENCE * order.rank))
        }
        Err(Exit::OutOfMemory(reason)) => {
            (Phase::OutOfMemory, reason.clone(), None, Some(after_leader))
        }
        Err(Exit::Failed(reason)) => (Phase::Failed, reason.clone(), None, None),
    };
    tracing::debug!("the generation has ended: {phase:?} {reason}");
    if patience.is_none() {
        board.set_replica(None);
    }
    board.report(|holding| {
        holding.set_phase(phase);
        holding.step = holding.step.filter(|_| patience.is_some());
        (holding.reason, holding.suspect) = (reason, suspect.map(|rank| rank as u32));
        holding.trained_json = outcome.ok().flatten();
    });
    patience
}

/// Whether it got to the end. An order must not wait for a store that is out of reach.
fn save_until_ordered(workplace: &Workplace, patience: Option<Duration>) -> bool {
    let stop = workplace.board.stop();
    save(workplace, patience, &stop);
    !stop.is_cancelled()
}

fn save(
    Workplace { board, store, .. }: &Workplace,
    patience: Option<Duration>,
    stop: &CancellationToken,
) {
    let (Some(replica), Some(patience)) = (board.replica(), patience) else { return };
    board.begin(Task::Storing(SAVE_ALLOWANCE));
    let saving = stop.run_until_cancelled(checkpoint::save_unless_saved(store, replica, patience));
    if let Some(Err(error)) = Handle::current().block_on(saving) {
        tracing::error!("cannot save: {error:#}");
    }
    board.begin(Task::Waiting);
}
