//! A run's curves as TensorBoard's event files.
//!
//! Nothing in the store grows, so each file continues the one before. They hold only steps that are
//! saved, and so none that a resumed run takes again.

use anyhow::Context;
use crc_fast::CrcAlgorithm;
use prost::Message;
use willis_report::{History, Point};
use willis_store::{Created, Folder};
use willis_study::RunSpec;

const FILE_PREFIX: &str = "events.out.tfevents.";
const FILE_VERSION: &str = "brain.Event:2";

/// The fields of TensorFlow's `Event` that scalars need.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// Optional, so that 0 is written too.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

/// Writes the points of a saved history that the store lacks. What fails is left to the next call.
pub async fn extend(store: &Folder, run: &RunSpec, history: &History) {
    let points = history.complete_points(run.steps);
    if let Err(error) = write(store, &run.home.events(), &points).await {
        tracing::warn!("cannot write TensorBoard's events: {error:#}");
    }
}

/// A file is named by the step that it follows, so that of two writers only one continues there.
async fn write(store: &Folder, folder: &str, points: &[Point]) -> anyhow::Result<()> {
    let start = format!("{folder}/{FILE_PREFIX}");
    let mut newest = store.list(folder).await?.into_iter().rfind(|name| name.starts_with(&start));
    loop {
        let after = match &newest {
            Some(name) => last_step(&store.read(name).await?)
                .with_context(|| format!("{} is damaged; delete it", store.address(name)))?,
            None => 0,
        };
        let (name, later) = (
            format!("{start}{after:012}"),
            &points[points.partition_point(|own| own.step <= after)..],
        );
        anyhow::ensure!(newest.as_ref() < Some(&name), "{folder} holds another run's events");
        if later.is_empty() || store.create(&name, encode(later).into()).await? == Created::Now {
            return Ok(());
        }
        newest = Some(name);
    }
}

fn encode(points: &[Point]) -> Vec<u8> {
    let now = willis_proto::now().as_secs_f64();
    let event = |point: &Point| {
        let scalar = |(tag, value): (&str, f64)| Scalar {
            tag: tag.into(),
            simple_value: Some(value as f32),
        };
        Event {
            wall_time: point.time.unwrap_or(now),
            step: point.step,
            file_version: None,
            summary: Some(Summary { values: point.values().map(scalar).collect() }),
        }
    };
    let header =
        Event { wall_time: now, file_version: Some(FILE_VERSION.into()), ..Event::default() };
    let mut file = Vec::new();
    // A record is its length and then its bytes, each followed by a checksum.
    for record in
        [header].into_iter().chain(points.iter().map(event)).map(|own| own.encode_to_vec())
    {
        for part in [&(record.len() as u64).to_le_bytes()[..], &record] {
            file.extend(part);
            file.extend(masked_checksum(part).to_le_bytes());
        }
    }
    file
}

/// As TFRecord defines it.
fn masked_checksum(bytes: &[u8]) -> u32 {
    let checksum = crc_fast::checksum(CrcAlgorithm::Crc32Iscsi, bytes) as u32;
    checksum.rotate_right(15).wrapping_add(0xa282_ead8)
}

fn last_step(mut file: &[u8]) -> Option<u64> {
    loop {
        let (length, rest) = file.split_first_chunk()?;
        let (record, rest) =
            rest.get(4..)?.split_at_checked(u64::from_le_bytes(*length) as usize)?;
        file = rest.get(4..)?;
        if file.is_empty() {
            return Some(Event::decode(record).ok()?.step);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn each_point_is_written_once_whoever_saves() {
        let root = tempfile::tempdir().unwrap();
        let store = Folder::open(root.path().to_str().unwrap()).unwrap();
        let points = [10, 20, 30, 40].map(|step| Point { step, ..Point::default() });
        for saved in [2, 1, 2] {
            write(&store, "events", &points[..saved]).await.unwrap();
        }
        tokio::try_join!(write(&store, "events", &points), write(&store, "events", &points[..3]))
            .unwrap();

        let mut written = 0;
        for name in store.list("events").await.unwrap() {
            assert_eq!(name, format!("events/{FILE_PREFIX}{written:012}"));
            written = last_step(&store.read(&name).await.unwrap()).unwrap();
        }
        assert_eq!(written, 40);
    }
}
