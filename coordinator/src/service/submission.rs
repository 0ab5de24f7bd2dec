//! What users do to studies: submit, cancel, resume and delete.

use std::sync::Arc;

use tokio::sync::OwnedMutexGuard;
use tonic::Status;
use willis_proto::{Claims, Reclaimed, Role, StudyStatus};
use willis_store::{Folder, Roots, folder_and_name};
use willis_study::{Origin, Study, StudyFile, check_name};

use super::journal::{self, Entry, Submission};
use super::studies::{Record, Standing, summary};
use super::{Service, refusal};
use crate::preparation::PreparedData;
use crate::records::{self, DATA, IDENTITY};

/// Each has a thread, and its cases' surveys in memory.
const MAX_RUNNING_STUDIES: usize = 200;

/// The folders that a study's results tell of.
fn sources(study: &Study) -> anyhow::Result<Vec<String>> {
    let mut folders: Vec<_> =
        [&study.dataset].into_iter().chain(&study.test).map(|own| own.folder.clone()).collect();
    for address in
        study.externals.iter().flat_map(|own| [&own.predictions, &own.test_predictions]).flatten()
    {
        folders.push(Folder::open(address)?);
    }
    for pretrained in study.models.iter().flat_map(|model| &model.pretrained) {
        folders.push(folder_and_name(&pretrained.file)?.0);
    }
    Ok(folders.iter().map(Folder::to_string).collect())
}

impl Service {
    pub async fn submit(
        self: &Arc<Self>,
        caller: &Claims,
        mut origin: Origin,
    ) -> Result<StudyStatus, Status> {
        let invalid = |error| Status::invalid_argument(refusal(error).message());
        let roots = match caller.data_roots.is_empty() {
            true => Roots::default(),
            false => Roots::new(&caller.data_roots).map_err(refusal)?,
        };
        if origin.base.as_os_str().is_empty() {
            origin.base = self.roots.narrowed_to(&roots).first().unwrap_or("/").into();
        }
        let name = StudyFile::parse(&origin).map_err(invalid)?.name().to_owned();
        check_name(&name).map_err(invalid)?;
        let _turn = self.turn(&name).await;
        // Some file systems ignore case.
        if let Some(other) =
            self.studies().keys().find(|other| other.eq_ignore_ascii_case(&name) && **other != name)
        {
            return Err(Status::already_exists(format!(
                "there is a study {other:?}; give this one a name that differs in more than case"
            )));
        }
        let earlier = self.record(&name).map(|_| self.to_read(caller, &name)).transpose()?;
        if earlier.is_none()
            && caller.role != Role::Admin
            && self.is_recorded(&name).await.map_err(refusal)?
        {
            return Err(Status::permission_denied(format!(
                "the store has a study {name:?} from `willis train`, which only an admin can take over; give yours another name"
            )));
        }
        let owner =
            earlier.as_ref().map_or(&caller.user, |earlier| &earlier.submission.owner).clone();
        let time = earlier
            .as_ref()
            .map_or(willis_proto::now().as_secs(), |earlier| earlier.submission.time);
        let mut submission = Submission { owner, origin, roots, data: Vec::new(), time };
        let study = self.resolve(&submission).await.map_err(invalid)?;
        submission.data = sources(&study).map_err(invalid)?;

        let is_same = |earlier: &&Arc<Record>| {
            (&earlier.submission.origin.text, &earlier.submission.data)
                == (&submission.origin.text, &submission.data)
        };
        let same = earlier.as_ref().filter(is_same);
        if let Some(earlier) = earlier.as_ref().filter(|earlier| !earlier.is_changeable_by(caller))
        {
            let owner = &earlier.submission.owner;
            return match same {
                Some(same) => self.status(same).await,
                None => Err(Status::permission_denied(format!(
                    "{owner} has a study {name:?}; give yours another name"
                ))),
            };
        }
        self.check_meaning(&study, earlier.as_deref().filter(|_| same.is_none()))
            .await
            .map_err(invalid)?;
        match same.filter(|same| {
            same.ended().map_or(same.is_running(), |ended| ended.state == "finished")
        }) {
            Some(same) => self.status(same).await,
            None => self.launch(caller, submission, study).await,
        }
    }

    async fn is_recorded(&self, study: &str) -> willis_store::Result<bool> {
        let name = format!("{}/{DATA}", records::study_folder(study));
        Ok(self.store.manifest::<serde::de::IgnoredAny>(&name).await?.is_some())
    }

    /// Refuses a study whose name stands for something else. That of a new name is settled by workers.
    async fn check_meaning(&self, study: &Study, replaced: Option<&Record>) -> anyhow::Result<()> {
        if let Some(replaced) = replaced.filter(|own| own.is_running())
            && !self.is_recorded(&study.name).await?
            && let Ok(earlier) = self.resolve(&replaced.submission).await
        {
            // One that is unusable has no meaning to keep.
            let _ = PreparedData::check(earlier, &self.store, &self.cluster).await;
        }
        if self.is_recorded(&study.name).await? {
            PreparedData::check(study.clone(), &self.store, &self.cluster).await?;
        }
        Ok(())
    }

    pub async fn resume(
        self: &Arc<Self>,
        caller: &Claims,
        name: &str,
    ) -> Result<StudyStatus, Status> {
        let (_turn, record) = self.to_change(caller, name).await?;
        let status = self.status(&record).await?;
        if status.state == "finished" || !status.has_ended() && status.failed_runs == 0 {
            return Ok(status);
        }
        let study = self.resolve(&record.submission).await.map_err(refusal)?;
        self.launch(caller, record.submission.clone(), study).await
    }

    /// Starts a new revision. Gangs of the one before go on without a pause.
    async fn launch(
        self: &Arc<Self>,
        caller: &Claims,
        submission: Submission,
        study: Study,
    ) -> Result<StudyStatus, Status> {
        let (name, earlier) = (study.name.clone(), self.record(&study.name));
        if earlier.as_ref().is_some_and(|earlier| earlier.is_being_deleted()) {
            return Err(Status::failed_precondition(format!(
                "{name} is partly deleted; run `willis delete` again"
            )));
        }
        if self.studies().values().filter(|own| own.ended().is_none() && own.name != name).count()
            >= MAX_RUNNING_STUDIES
        {
            return Err(Status::resource_exhausted(format!(
                "{MAX_RUNNING_STUDIES} studies are running, which is the limit"
            )));
        }
        self.check_term().await?;
        let (entry, after) = (
            Entry { submission, ended: None },
            earlier.as_ref().map_or(0, |earlier| earlier.entry),
        );
        let number = journal::append(&self.store, &name, after, &entry).await.map_err(refusal)?;
        let starting = self.cluster.starting(&name);
        if let Some(earlier) = earlier {
            earlier.stop().await;
        }
        let runs = study.runs().count();
        self.start(&name, number, entry.submission, Some(study), starting).map_err(refusal)?;
        tracing::info!(study = name, "{} has started it, with {runs} runs", caller.user);
        // A successor that has started meanwhile may not have read it.
        self.check_term().await?;
        self.status(&*self.to_read(caller, &name)?).await
    }

    pub async fn cancel(&self, caller: &Claims, name: &str) -> Result<StudyStatus, Status> {
        let (_turn, record) = self.to_change(caller, name).await?;
        if let Standing::Live { tracker, .. } = &record.standing {
            let (state, reason) = ("cancelled".into(), format!("{} has cancelled it", caller.user));
            tracing::info!(study = name, "{reason}");
            let status = StudyStatus { state, reason, ..tracker.status(&self.cluster) };
            self.conclude(record.entry, &record.submission, status).await.map_err(refusal)?;
            record.stop().await;
        }
        self.status(&*self.to_read(caller, name)?).await
    }

    pub async fn delete(&self, caller: &Claims, name: &str) -> Result<Reclaimed, Status> {
        let (_turn, record) = self.to_change(caller, name).await?;
        if record.is_running() {
            return Err(Status::failed_precondition(format!(
                "{name} is running; `willis cancel {name}` stops it"
            )));
        }
        self.check_term().await?;
        let removal = async {
            let (folder, store) = (records::study_folder(name), &self.store);
            let (files, bytes) = self.measure(name).await?;
            let (study, owner, state) =
                (name.into(), record.submission.owner.clone(), "deleting".into());
            let status = StudyStatus { study, owner, state, ..StudyStatus::default() };
            let entry =
                Entry { submission: record.submission.clone(), ended: Some(status.clone()) };
            // On a full disk, deleting is what makes room.
            let number = journal::append(store, name, record.entry, &entry)
                .await
                .unwrap_or(record.entry + 1);
            self.remember(name.into(), number, entry.submission, summary(status));
            // First, so that no worker saves any more.
            store.delete(&format!("{folder}/{IDENTITY}")).await?;
            store.delete_all(&folder).await?;
            self.logbook.delete(name).await?;
            // In order, so that the study is listed until all of it is gone.
            for entry in store.list(&journal::folder(name)).await? {
                store.delete(&entry).await?;
            }
            store.delete_all(&journal::folder(name)).await?;
            anyhow::Ok(Reclaimed { files, bytes })
        };
        let reclaimed = removal.await.map_err(refusal)?;
        self.studies().remove(name);
        tracing::info!("{} has deleted the study {name}", caller.user);
        Ok(reclaimed)
    }

    async fn turn(&self, name: &str) -> OwnedMutexGuard<()> {
        let turn = {
            let mut turns = self.turns.lock().expect("no holder of the lock panics");
            turns.retain(|_, turn| Arc::strong_count(turn) > 1);
            turns.entry(name.to_ascii_lowercase()).or_default().clone()
        };
        turn.lock_owned().await
    }

    async fn to_change(
        &self,
        caller: &Claims,
        name: &str,
    ) -> Result<(OwnedMutexGuard<()>, Arc<Record>), Status> {
        let (turn, record) = (self.turn(name).await, self.to_read(caller, name)?);
        if !record.is_changeable_by(caller) {
            let owner = &record.submission.owner;
            return Err(Status::permission_denied(format!(
                "{name} is {owner}'s; only its owner or an admin can change it"
            )));
        }
        Ok((turn, record))
    }
}
