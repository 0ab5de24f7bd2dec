//! The pool with scripted workers, and a clock that the test moves.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use willis_proto::{Assign, Holding, Offer, Order, Pace, order};
use willis_study::{DeviceKind, Needs, Precision};

use super::*;
use crate::schedule::Wants;

struct Script {
    orders: UnboundedReceiver<Result<Order, tonic::Status>>,
    heartbeat: Heartbeat,
    /// Of each release, whether it asked for a checkpoint.
    releases: Vec<bool>,
    order: Option<Assign>,
    is_silent: bool,
    steps: bool,
}

struct Stage {
    cluster: Cluster,
    now: Instant,
    workers: BTreeMap<WorkerId, Script>,
    outcome: BoxFuture<'static, anyhow::Result<Vec<u8>>>,
    /// Whether workers that join get through a step.
    steps: bool,
    _ticket: Ticket,
}

impl Stage {
    /// One run of 24 slots.
    fn new(workers: u64) -> Self {
        Self::with(workers, true)
    }

    fn with(workers: u64, steps: bool) -> Self {
        let (cluster, key) = (Cluster::default(), RunKey::default());
        let needs = Needs { min_workers: 1, max_workers: usize::MAX, ..Needs::default() };
        let wants = Wants::new("ada".into(), needs, Precision::F32);
        let (ticket, spec) = (cluster.ticket(Some(key.clone())), Arc::new(|| unreachable!()));
        let training = Training {
            key,
            spec,
            steps: 100,
            batch: 24,
            slot_group: 1,
            checkpoint_every: None,
            is_even: false,
        };
        let outcome = ticket.train(Claim::new(wants, 24), training).boxed();
        let mut stage = Self {
            cluster,
            now: Instant::now(),
            workers: BTreeMap::new(),
            outcome,
            steps,
            _ticket: ticket,
        };
        (0..workers).for_each(|id| stage.join(id, None));
        stage.pass(1);
        stage
    }

    fn join(&mut self, id: WorkerId, holding: Option<Holding>) {
        let (sender, orders) = unbounded_channel();
        let offer = Offer {
            name: format!("w{}", id % 100),
            precisions: vec!["f32".into()],
            ..Offer::default()
        };
        let heartbeat =
            Heartbeat { orders_taken: Some(0), memory_mib: 1000, holding, ..Heartbeat::default() };
        let hello = Hello { id, offer: Some(offer), heartbeat: Some(heartbeat.clone()) };
        self.cluster.change().join(hello, "lab".into(), 0, sender, self.now);
        self.workers.insert(
            id,
            Script {
                orders,
                heartbeat,
                releases: Vec::new(),
                order: None,
                is_silent: false,
                steps: self.steps,
            },
        );
    }

    /// Meanwhile the workers do as they are told.
    fn pass(&mut self, seconds: u64) {
        for _ in 0..4 * seconds {
            self.now += Duration::from_millis(250);
            for (&id, script) in self.workers.iter_mut().filter(|(_, script)| !script.is_silent) {
                while let Ok(Ok(Order { body: Some(body) })) = script.orders.try_recv() {
                    *script.heartbeat.orders_taken.as_mut().unwrap() += 1;
                    script.order = match body {
                        order::Body::Assign(order) => Some(order),
                        order::Body::Release(order) => {
                            script.releases.push(order.save);
                            None
                        }
                        order::Body::DoJob(_) => unreachable!(),
                    };
                    script.heartbeat.holding =
                        script.order.clone().map(|Assign { run, generation, gang, .. }| Holding {
                            run,
                            generation,
                            gang,
                            step: Some(1),
                            loss: script.steps.then_some(1.0),
                            phase: Phase::Training.into(),
                            ..Holding::default()
                        });
                }
                self.cluster.change().hear(id, script.heartbeat.clone(), self.now);
            }
            self.cluster.change().reconcile(self.now);
        }
    }

    fn script(&mut self, id: WorkerId) -> &mut Script {
        self.workers.get_mut(&id).unwrap()
    }

    fn holding(&mut self, id: WorkerId) -> &mut Holding {
        self.script(id).heartbeat.holding.as_mut().unwrap()
    }

    /// As this member was told.
    fn slots(&mut self, id: WorkerId) -> Vec<u32> {
        self.script(id)
            .order
            .iter()
            .flat_map(|order| &order.members)
            .map(|member| member.slots)
            .collect()
    }

    fn failure(&mut self) -> Option<String> {
        Some((&mut self.outcome).now_or_never()?.unwrap_err().to_string())
    }
}

#[test]
fn a_silent_or_stalled_member_is_replaced_without_the_store() {
    let mut stage = Stage::new(3);
    assert_eq!(stage.slots(0), [8, 8, 8]);
    stage.script(2).is_silent = true;
    stage.pass(5);
    assert_eq!(stage.slots(0), [8, 8, 8]);
    stage.pass(2);
    assert_eq!(stage.slots(0), [12, 12]);
    stage.script(1).heartbeat.is_overdue = true;
    stage.pass(1);
    assert_eq!(stage.slots(0), [24]);
    assert_eq!(stage.script(1).releases, [false]);
    assert!(!stage.script(0).order.as_ref().unwrap().consult_store);
}

#[test]
fn a_drained_worker_saves_only_what_would_be_lost() {
    let mut stage = Stage::new(2);
    for (id, saves) in [(0, false), (1, true)] {
        stage.cluster.change().drained.insert(format!("w{id}"), "lab".into());
        stage.pass(1);
        assert_eq!(stage.script(id).releases, [saves]);
    }
}

#[test]
fn only_the_current_generation_can_end_a_run() {
    let mut stage = Stage::new(1);
    let mut stale = stage.holding(0).clone();
    stage.script(0).is_silent = true;
    stage.join(1, None);
    stage.pass(8);
    stage.holding(1).step = Some(50);
    stage.pass(1);
    (stale.phase, stale.trained_json) = (Phase::Trained.into(), Some(b"stale".into()));
    stage.join(0, Some(stale));
    stage.pass(1);
    (stage.holding(1).phase, stage.holding(1).trained_json) =
        (Phase::Trained.into(), Some(b"current".into()));
    stage.pass(1);
    assert_eq!(stage.outcome.now_or_never().unwrap().unwrap(), b"current");
}

#[test]
fn a_run_that_kills_its_workers_is_given_up() {
    let mut stage = Stage::with(1, false);
    for id in 0..5 {
        assert_eq!(stage.failure(), None);
        stage.cluster.change().lose(id, "has ended");
        stage.join(id + 1, None);
        stage.pass(1);
    }
    assert!(stage.failure().unwrap().contains("w4 has ended"));
}

#[test]
fn a_worker_that_dies_again_and_again_loses_the_run_to_another() {
    let mut stage = Stage::with(1, false);
    stage.join(1, None);
    stage.cluster.change().drained.insert("w1".into(), "lab".into());
    for id in [0, 100] {
        stage.cluster.change().lose(id, "has ended");
        stage.join(id + 100, None);
        stage.pass(1);
    }
    stage.cluster.change().drained.clear();
    stage.pass(1);
    assert_eq!((stage.slots(200), stage.slots(1), stage.failure()), (vec![], vec![24], None));
}

#[test]
fn newcomers_that_are_unfit_or_small_do_not_fail_a_run() {
    let mut stage = Stage::new(1);
    (stage.holding(0).slot_bytes, stage.steps) = (Some(1), false);
    for id in 1..=8 {
        stage.join(id, None);
        stage.pass(1);
        stage.holding(id).set_phase([Phase::Unfit, Phase::OutOfMemory][id as usize % 2]);
        stage.pass(1);
    }
    assert_eq!((stage.slots(0), stage.failure()), (vec![24], None));
}

#[test]
fn a_run_that_fails_on_one_worker_goes_on_with_the_others() {
    let mut stage = Stage::new(2);
    stage.holding(0).set_phase(Phase::Unfit);
    stage.pass(1);
    assert_eq!((stage.slots(1), stage.failure()), (vec![24], None));
    (stage.holding(1).phase, stage.holding(1).reason) =
        (Phase::OutOfMemory.into(), "no room".into());
    stage.pass(1);
    assert_eq!(stage.failure().unwrap(), "w1: no room");
}

#[test]
fn a_failing_run_does_not_wait_for_a_drained_worker_for_ever() {
    let mut stage = Stage::new(1);
    stage.cluster.change().drained.insert("w1".into(), "lab".into());
    stage.join(1, None);
    (stage.holding(0).phase, stage.holding(0).reason) = (Phase::Unfit.into(), "full".into());
    stage.pass(50);
    assert_eq!(stage.failure(), None);
    stage.pass(15);
    assert_eq!(stage.failure().unwrap(), "w0: full");
}

#[test]
fn a_replica_that_is_ahead_is_saved_if_it_leaves_before_the_others_catch_up() {
    let mut stage = Stage::with(2, false);
    stage.holding(0).step = Some(50);
    stage.pass(1);
    stage.cluster.change().drained.insert("w0".into(), "lab".into());
    stage.pass(2);
    assert_eq!(stage.script(0).releases, [true]);
    assert!(stage.script(1).order.as_ref().unwrap().consult_store);
}

#[test]
fn a_gang_stays_where_it_is_while_its_study_is_queued_again() {
    let mut stage = Stage::new(1);
    let starting = stage.cluster.starting("");
    stage.join(1, None);
    stage.pass(2);
    assert_eq!(stage.slots(1), [0; 0]);
    drop(starting);
    stage.pass(1);
    assert_eq!((stage.slots(0), stage.script(0).releases.len()), (vec![12, 12], 0));
}

#[test]
fn a_replica_that_differs_from_most_is_left_out() {
    let mut stage = Stage::new(3);
    for id in 0..3 {
        let holding = stage.holding(id);
        (holding.phase, holding.step, holding.suspect) = (Phase::Diverged.into(), None, Some(1));
    }
    stage.pass(1);
    assert_eq!((stage.slots(0), stage.slots(1)), (vec![12, 12], vec![]));
    assert!(stage.script(0).order.as_ref().unwrap().consult_store);
}

#[test]
fn a_worker_that_nobody_reaches_works_alone() {
    let mut stage = Stage::new(3);
    for _ in 0..2 {
        // The links into and out of worker 1 fail.
        for id in 0..2 {
            (stage.holding(id).phase, stage.holding(id).suspect) =
                (Phase::Waiting.into(), Some(id as u32 + 1));
        }
        stage.pass(2);
    }
    assert_eq!((stage.slots(0), stage.slots(1)), (vec![12, 12], vec![]));
    stage.pass(30);
    assert_eq!(stage.slots(1).len(), 3);
}

#[test]
fn the_faster_member_gets_more_slots_and_a_slow_link_ends_the_gang() {
    let mut stage = Stage::new(2);
    let mut measure = |waits: [f64; 2], step_seconds| {
        for (id, waiting_seconds) in (0..).zip(waits) {
            stage.holding(id).pace = Some(Pace { step_seconds, waiting_seconds });
        }
        stage.pass(7);
        stage.slots(0)
    };
    assert_eq!(measure([0.06, 0.0], 1.2), [12, 12]);
    assert_eq!(measure([0.8, 0.0], 1.2), [18, 6]);
    assert_eq!(measure([1.0, 1.0], 1.6), [24]);
}

#[test]
fn bf16_is_chosen_if_every_gpu_that_could_take_a_model_has_it() {
    let (cluster, now) = (Cluster::default(), Instant::now());
    let join = |id, device: &str, model: &str, precisions: &[&str]| {
        let precisions = precisions.iter().map(|&own| own.into()).collect();
        let offer = Offer {
            name: model.into(),
            device: device.into(),
            model: model.into(),
            precisions,
            ..Offer::default()
        };
        let hello = Hello { id, offer: Some(offer), heartbeat: Some(Heartbeat::default()) };
        cluster.change().join(hello, "lab".into(), 0, unbounded_channel().0, now);
    };
    let best = |device, gpu: Option<&str>| {
        let needs = Needs { device, gpu: gpu.map(Into::into), ..Needs::default() };
        cluster.look().best_precision(needs, now)
    };
    join(1, "cpu", "cpu", &["f32"]);
    assert_eq!(best(None, None), Precision::F32);
    join(2, "cuda", "A100", &["f32", "bf16"]);
    assert_eq!(best(None, None), Precision::Bf16);
    assert_eq!(best(Some(DeviceKind::Cpu), None), Precision::F32);
    join(3, "cuda", "T4", &["f32"]);
    assert_eq!(best(None, None), Precision::F32);
    assert_eq!(best(Some(DeviceKind::Cuda), Some("a100")), Precision::Bf16);
}
