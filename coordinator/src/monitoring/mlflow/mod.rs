//! Tracking in MLflow.
//!
//! Nothing is queued. Each round compares what MLflow has with what the store has, and sends the
//! difference. An outage of either, a restart and an ordinary update are thus one code path.

mod client;
mod mirror;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio_util::sync::CancellationToken;
use willis_proto::{Claims, Role, StudyStatus};

use self::client::Client;
use self::mirror::Mirror;
use super::Studies;
use crate::records;
use crate::tracker::stop_runs;

const LEAST_PAUSE: Duration = Duration::from_secs(5);
const MOST_PAUSE: Duration = Duration::from_secs(60);
/// After a round, MLflow is left to others for so many times as long, within those two.
const BREATHER: u32 = 4;
/// The workers of a study that has stopped have saved by then.
const SETTLING: Duration = Duration::from_secs(60);
/// How long a process that ends waits for its last round; and how long if the one before has failed.
const LAST_ROUND: Duration = Duration::from_secs(15);
const LAST_CHANCE: Duration = Duration::from_secs(2);

/// A tracking server.
#[derive(Clone)]
pub struct Mlflow {
    client: Arc<Client>,
    is_behind: Arc<AtomicBool>,
}

/// What spares a round work. Losing it loses nothing else.
#[derive(Default)]
struct Memory {
    /// The revisions that have ended, and of which MLflow has everything.
    settled: HashSet<(String, Instant)>,
    /// The identity of each study that MLflow was last told is under way.
    open: HashMap<String, String>,
}

impl Mlflow {
    /// The experiment and the credentials come from MLflow's usual environment variables.
    pub fn new(uri: &str) -> anyhow::Result<Self> {
        Ok(Self { client: Client::new(uri)?.into(), is_behind: Arc::default() })
    }

    pub(super) fn is_behind(&self) -> bool {
        self.is_behind.load(Ordering::Relaxed)
    }

    /// Keeps it up to date. Once `ended` is cancelled it makes a last round, for a bounded time.
    pub(super) async fn follow(&self, studies: &Studies, ended: &CancellationToken) {
        let rounds = async {
            let mut memory = Memory::default();
            loop {
                let (is_last, began) = (ended.is_cancelled(), Instant::now());
                let outcome = self.round(studies, &mut memory, is_last).await;
                match (self.is_behind.swap(outcome.is_err(), Ordering::Relaxed), &outcome) {
                    (false, Err(error)) => {
                        tracing::warn!("MLflow is behind, and catches up later: {error:#}")
                    }
                    (true, Ok(())) => tracing::info!("MLflow has caught up"),
                    _ => {}
                }
                if is_last {
                    return outcome.is_ok();
                }
                let pause = (began.elapsed() * BREATHER).clamp(LEAST_PAUSE, MOST_PAUSE);
                ended.run_until_cancelled(tokio::time::sleep(pause)).await;
            }
        };
        let patience = async {
            ended.cancelled().await;
            tokio::time::sleep(if self.is_behind() { LAST_CHANCE } else { LAST_ROUND }).await;
        };
        let is_up_to_date = tokio::select! {
            has_succeeded = rounds => has_succeeded,
            () = patience => false,
        };
        if !is_up_to_date {
            tracing::warn!(
                "MLflow is not up to date; it catches up when this command is run again"
            );
        }
    }

    /// A study that cannot be mirrored holds up no other.
    async fn round(
        &self,
        studies: &Studies,
        memory: &mut Memory,
        is_last: bool,
    ) -> anyhow::Result<()> {
        if !studies.are_its_own() {
            return Ok(());
        }
        let (admin, store) = (Claims::new("", Role::Admin), studies.store());
        let experiment = &self.client.experiment().await?;
        let mirror = |identity| Mirror { client: &self.client, store, experiment, identity };
        for (name, identity) in memory.open.clone() {
            if records::identity(store, &name).await?.as_ref() != Some(&identity) {
                mirror(identity).abandon("the study was deleted").await?;
                memory.open.remove(&name);
            }
        }
        let (mut summaries, mut outcome) = (studies.summaries(&admin), Ok(()));
        // Those under way first, since the others may be years of work.
        summaries.sort_by_key(StudyStatus::has_ended);
        for StudyStatus { study: name, .. } in summaries {
            let Ok(revision) = studies.to_read(&admin, &name) else { continue };
            let key = revision.key();
            if memory.settled.contains(&key) {
                continue;
            }
            let update = async {
                // It gets one when its data is ready.
                let Some(identity) = records::identity(store, &name).await? else { return Ok(()) };
                let (mut status, age) = (revision.status().await, key.1.elapsed());
                if is_last && !status.has_ended() {
                    let (state, reason) =
                        ("cancelled".into(), "its coordinator has stopped".into());
                    status = stop_runs(StudyStatus { state, reason, ..status });
                }
                memory.open.insert(name.clone(), identity.clone());
                mirror(identity).update(&status).await?;
                if status.has_ended() {
                    memory.open.remove(&name);
                    memory
                        .settled
                        .extend((status.state == "finished" || age > SETTLING).then_some(key));
                }
                anyhow::Ok(())
            };
            outcome = outcome.and(update.await.with_context(|| name.clone()));
        }
        outcome
    }
}
