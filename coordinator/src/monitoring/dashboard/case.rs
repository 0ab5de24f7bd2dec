//! A case, slice by slice, with the truth and each model's mask.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use maud::{Output, ToHtml, html};
use serde::Serialize;
use tonic::Status;
use willis_imaging::Plane;
use willis_report::{Picture, Stack};
use willis_store::Object;

use super::Visit;
use super::archive::Opened;
use super::cases::{Scored, scored};
use super::widgets::{link, path};
use crate::pictures::{MaskFile, read_stack};
use crate::records;
use crate::server::apart;
use crate::service::refusal;

/// Each holds a scan and a mask of every model.
const MOST_SCANS: usize = 2;

#[derive(Default)]
pub struct Scans {
    /// The one that was looked at last comes first.
    kept: Mutex<VecDeque<Arc<Scan>>>,
    /// Held while one is read, which bounds memory.
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// A study's revision, and a case's masks.
type Key = (Instant, Vec<Object>);

impl Scans {
    fn kept(&self) -> MutexGuard<'_, VecDeque<Arc<Scan>>> {
        self.kept.lock().expect("no holder of the lock panics")
    }

    fn find(&self, key: &Key) -> Option<Arc<Scan>> {
        let mut kept = self.kept();
        let index = kept.iter().position(|own| own.key == *key)?;
        kept.make_contiguous()[..=index].rotate_right(1);
        kept.front().cloned()
    }
}

struct Scan {
    key: Key,
    channel: String,
    stack: Stack,
}

#[derive(Serialize)]
pub struct CaseView {
    study: String,
    #[serde(flatten)]
    scored: Scored,
    channel: String,
    /// In each plane, where it has the most labelled voxels.
    planes: Vec<SliceView>,
}

#[derive(Serialize)]
pub struct SliceView {
    /// Counted from 0.
    slice: usize,
    slices: usize,
    #[serde(flatten)]
    picture: Picture,
    #[serde(skip)]
    plane: Plane,
}

pub async fn view(
    visit: &Visit,
    (study, fold, case): (String, u64, String),
) -> Result<CaseView, Status> {
    let (scored, scan) = open(visit, &study, fold, &case).await?;
    let planes =
        Plane::ALL.map(|plane| SliceView::new(&scan.stack, plane, scan.stack.busiest(plane)));
    Ok(CaseView { study, scored, channel: scan.channel.clone(), planes: planes.into() })
}

pub async fn slice(
    visit: &Visit,
    (study, fold, case, plane, slice): (String, u64, String, Plane, usize),
) -> Result<SliceView, Status> {
    let (_, scan) = open(visit, &study, fold, &case).await?;
    match scan.stack.slices(plane) {
        slices if slice < slices => Ok(SliceView::new(&scan.stack, plane, slice)),
        slices => {
            Err(Status::not_found(format!("{case} has the {plane} slices 0 to {}", slices - 1)))
        }
    }
}

async fn open(
    visit: &Visit,
    study: &str,
    fold: u64,
    case: &str,
) -> Result<(Scored, Arc<Scan>), Status> {
    let opened = visit.open(study).await?;
    let scored = scored(&opened, |own, id| (own, id) == (fold, case)).await?.pop();
    let scored = scored.ok_or_else(|| {
        Status::not_found(format!("no finished run of fold {fold} has scored a case {case:?}"))
    })?;
    let key =
        (opened.shelf.key.1, Vec::from_iter(scored.predictions.iter().map(|own| own.mask.clone())));
    let dashboard = visit.dashboard.clone();
    if let Some(scan) = dashboard.scans.find(&key) {
        return Ok((scored, scan));
    }
    let turn = dashboard.scans.turn.clone().lock_owned().await;
    // Apart, so that a slow read outlasts its request and serves the next.
    apart(async move || {
        let (_turn, scans) = (turn, &dashboard.scans);
        if let Some(scan) = scans.find(&key) {
            return Ok((scored, scan));
        }
        scans.kept().truncate(MOST_SCANS - 1);
        let (channel, stack) = read(&opened, &scored).await?;
        let scan = Arc::new(Scan { key, channel, stack });
        scans.kept().push_front(scan.clone());
        Ok((scored, scan))
    })
    .await
}

async fn read(opened: &Opened, scored: &Scored) -> Result<(String, Stack), Status> {
    let (study, store) = (opened.study().await?, opened.store());
    let reading = async {
        let mut masks = Vec::new();
        for own in &scored.predictions {
            masks.push(MaskFile {
                caption: format!("{}: {:.3}", own.model, own.dice),
                address: store.address(&own.mask.name),
                bytes: store.get_object(&own.mask).await?,
            });
        }
        let surveyed = records::mask_digest(store, &study.name, &scored.case).await?;
        read_stack(study, &study.dataset, &scored.case, &surveyed, masks).await
    };
    reading.await.map_err(|error| refusal(error.context(format!("cannot show {}", scored.case))))
}

impl SliceView {
    fn new(stack: &Stack, plane: Plane, slice: usize) -> Self {
        Self { slice, slices: stack.slices(plane), picture: stack.picture(plane, slice), plane }
    }
}

impl ToHtml for SliceView {
    fn append_html_to(&self, output: &mut Output) {
        output.push(self.picture.draw(&format!("{}-{}", self.plane, self.slice)));
    }
}

impl ToHtml for CaseView {
    fn append_html_to(&self, output: &mut Output) {
        let (study, Scored { case, fold, .. }) = (&self.study, &self.scored);
        let own = path(&["studies", study, "cases", &fold.to_string(), case]);
        output.push(html! {
            // Fetching it again would undo the scrolling.
            .viewer data-still {
                h1 { a href=(link(&["studies", study])) { (study) } " / " a href=(link(&["studies", study, "cases"])) { "cases" } " / " (case) }
                p.quiet {
                    "Fold " (fold) ", " (self.channel) ", with each model's Dice. " (Picture::legend())
                    " Move through the slices with a slider, its arrow keys, or the wheel."
                }
                label { input #masks type="checkbox" checked; " Show the masks" }
                @for view in &self.planes {
                    section.plane data-slices={ (own) "/" (view.plane) } {
                        label.slider {
                            b { (view.plane) }
                            input id=(view.plane) type="range" min="0" max=(view.slices - 1) value=(view.slice);
                            span { "slice " output { (view.slice) } " of 0 to " (view.slices - 1) }
                        }
                        .slice { (view) }
                    }
                }
            }
        });
    }
}
