//! Where a worker's connection and its training thread meet: the latest order goes one way, and
//! the worker's state the other.

use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use willis_proto::holding::Phase;
use willis_proto::{Assign, Course, Heartbeat, Holding};

use crate::replica::Replica;

/// The least that a gang gets to reach the end of its step, and to stop there together.
const LEAST_GRACE: Duration = Duration::from_millis(500);

pub enum Duty {
    Train(Assign),
    Release {
        save: bool,
    },
    /// `inherits` says that an order which it had not taken up yet left the run's state to it.
    Leave {
        inherits: bool,
    },
}

/// What the training thread is at, which decides when it is overdue.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Task {
    /// For other members or for an order, whose delay is not its fault.
    #[default]
    Waiting,
    Computing(Duration),
    Storing(Duration),
}

#[derive(Default)]
pub struct Board {
    state: Mutex<State>,
    posted: Condvar,
    /// For news that should not wait for the next heartbeat.
    pub changed: Notify,
    /// Cancelled when the training thread has ended.
    pub left: CancellationToken,
}

#[derive(Default)]
struct State {
    next: Option<Duty>,
    /// Ends the present duty.
    stop: CancellationToken,
    /// When the present step ends at the latest, if all goes well.
    step_due: Option<Instant>,
    is_leaving: bool,
    is_leader: bool,
    holding: Option<Holding>,
    /// Until it is sent.
    course: Option<Course>,
    replica: Option<Arc<Replica>>,
    task: Task,
    task_began: Option<Instant>,
    memory_bytes: u64,
}

impl Board {
    /// Replaces any order that is not taken up yet. A gang that is stepping gets the time to end its
    /// step, so that no work is lost; one that waits for a lost member is past that time.
    pub fn post(&self, duty: Duty) {
        let mut state = self.state();
        if state.is_leaving {
            return;
        }
        state.is_leaving = matches!(duty, Duty::Leave { .. });
        state.next = Some(duty);
        let grace = state.step_due.map_or(Duration::ZERO, |due| {
            due.saturating_duration_since(Instant::now()).max(LEAST_GRACE)
        });
        let stop = state.stop.clone();
        tokio::spawn(async move {
            tokio::time::sleep(grace).await;
            stop.cancel();
        });
        self.posted.notify_one();
    }

    pub fn leave(&self) {
        let inherits = matches!(
            self.state().next,
            Some(Duty::Train(Assign { rank: 0, .. }) | Duty::Release { save: true })
        );
        self.post(Duty::Leave { inherits });
        self.changed.notify_one();
    }

    /// The token that the next order cancels.
    pub fn stop(&self) -> CancellationToken {
        self.state().stop.clone()
    }

    pub fn has_order(&self) -> bool {
        self.state().next.is_some()
    }

    /// The next duty with the token that ends it, unless none comes in time.
    pub fn take(&self, patience: Duration) -> Option<(Duty, CancellationToken)> {
        let waited =
            self.posted.wait_timeout_while(self.state(), patience, |state| state.next.is_none());
        let (mut state, _) = waited.expect("no holder of the lock panics");
        let duty = state.next.take()?;
        let held = state.holding.take();
        state.is_leader = matches!(&duty, Duty::Train(order) if order.rank == 0);
        // In the same breath, so that no heartbeat has the order as taken beside the old state.
        state.holding = match &duty {
            Duty::Train(order) => {
                let same = held.filter(|held| held.run == order.run).unwrap_or_default();
                Some(Holding {
                    run: order.run.clone(),
                    generation: order.generation,
                    gang: order.gang.clone(),
                    step: same.step,
                    device_seconds: same.device_seconds,
                    resumed_from: same.resumed_from,
                    ..Holding::default()
                })
            }
            _ => {
                held.map(|held| Holding { phase: Phase::Saving.into(), trained_json: None, ..held })
            }
        };
        state.stop = CancellationToken::new();
        self.changed.notify_one();
        Some((duty, state.stop.clone()))
    }

    /// Changes what heartbeats say of the run.
    pub fn report(&self, change: impl FnOnce(&mut Holding)) {
        let news = |held: &Holding| {
            (held.phase, held.step.is_some(), held.loss.is_some(), held.pace.is_some())
        };
        if let Some(holding) = &mut self.state().holding {
            let before = news(holding);
            change(holding);
            if news(holding) != before {
                self.changed.notify_one();
            }
        }
    }

    /// Has this sent after the next heartbeat, unless a later one comes first.
    pub fn show_course(&self, course: Course) {
        self.state().course = Some(course);
    }

    pub fn take_course(&self) -> Option<Course> {
        self.state().course.take()
    }

    pub fn set_replica(&self, replica: Option<Arc<Replica>>) {
        self.state().replica = replica;
    }

    pub fn replica(&self) -> Option<Arc<Replica>> {
        self.state().replica.clone()
    }

    /// The replica that it trains, if it leads its gang.
    pub fn led_replica(&self) -> Option<Arc<Replica>> {
        let state = self.state();
        state.replica.clone().filter(|_| state.is_leader)
    }

    pub fn is_saving(&self) -> bool {
        self.state().holding.as_ref().is_some_and(|held| held.phase() == Phase::Saving)
    }

    /// It has no run, and this much memory for the next.
    pub fn set_idle(&self, memory_bytes: u64) {
        let mut state = self.state();
        state.memory_bytes = memory_bytes;
        if state.holding.take().is_some() {
            self.changed.notify_one();
        }
    }

    pub fn memory_bytes(&self) -> u64 {
        self.state().memory_bytes
    }

    /// Starts the clock anew, and returns the task before.
    pub fn begin(&self, task: Task) -> Task {
        let mut state = self.state();
        state.task_began = Some(Instant::now());
        std::mem::replace(&mut state.task, task)
    }

    pub fn set_step_due(&self, due: Option<Instant>) {
        self.state().step_due = due;
    }

    pub fn heartbeat(&self, orders_posted: u64) -> Heartbeat {
        let state = self.state();
        let is_past = |allowance| state.task_began.is_some_and(|began| began.elapsed() > allowance);
        Heartbeat {
            orders_taken: state.next.is_none().then_some(orders_posted),
            holding: state.holding.clone(),
            memory_mib: state.memory_bytes >> 20,
            is_leaving: state.is_leaving,
            is_overdue: matches!(state.task, Task::Computing(allowance) | Task::Storing(allowance) if is_past(allowance)),
            awaits_store: matches!(state.task, Task::Storing(_)),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder of the lock panics")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_own_work_makes_a_worker_overdue() {
        let (board, moment) = (Board::default(), Duration::from_millis(1));
        for (task, is_overdue) in [
            (Task::Computing(moment), true),
            (Task::Storing(moment), true),
            (Task::Computing(Duration::MAX), false),
            (Task::Waiting, false),
        ] {
            board.begin(task);
            std::thread::sleep(2 * moment);
            assert_eq!(board.heartbeat(0).is_overdue, is_overdue);
        }
    }

    #[tokio::test]
    async fn the_latest_order_counts_and_none_after_leaving() {
        let board = Board::default();
        board.post(Duty::Release { save: false });
        board.post(Duty::Train(Assign::default()));
        assert_eq!(board.heartbeat(2).orders_taken, None);
        let Some((Duty::Train(_), stop)) = board.take(Duration::ZERO) else { panic!() };
        assert_eq!(board.heartbeat(2).orders_taken, Some(2));
        board.leave();
        board.post(Duty::Train(Assign::default()));
        stop.cancelled().await;
        assert!(matches!(board.take(Duration::ZERO), Some((Duty::Leave { inherits: false }, _))));
    }
}
