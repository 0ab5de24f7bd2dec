//! A coordinator's answers as tables and as JSON.

use std::time::{Duration, SystemTime};

use indicatif::HumanBytes;
use serde_json::{Map, Value};
use willis_proto::{LogLine, Overview, RunStatus, StudyStatus, TokenInfo, WorkerStatus};

use crate::output::{duration, printable, table};
use crate::progress::summarise;

/// The runs in a table; those at work or failed come first.
const MOST_RUNS: usize = 100;
/// The characters of a reason in a table.
const REASON_WIDTH: usize = 70;

/// The key under which the coordinator sends further keys as text.
const RESULT: &str = "result_json";

/// Has the keys of `train`'s JSON.
pub fn study_json(status: &StudyStatus) -> anyhow::Result<Value> {
    let unpack = |own: &mut Value| -> anyhow::Result<Map<String, Value>> {
        let packed = own.as_object_mut().and_then(|keys| keys.shift_remove(RESULT));
        Ok(packed
            .as_ref()
            .and_then(Value::as_str)
            .map(serde_json::from_str)
            .transpose()?
            .unwrap_or_default())
    };
    let mut json = serde_json::to_value(status)?;
    let mut outcome = unpack(&mut json)?;
    let finished = outcome
        .shift_remove("runs")
        .and_then(|runs| serde_json::from_value::<Vec<Map<_, _>>>(runs).ok());
    let mut finished = finished.into_iter().flatten();
    for run in json["runs"].as_array_mut().into_iter().flatten() {
        let none = ["bundle", "weights", "predictions", "dataset"]
            .map(|key| (key.to_owned(), Value::Null));
        let keys =
            none.into_iter().chain(unpack(run)?).chain(finished.next().into_iter().flatten());
        keys.for_each(|(key, value)| run[key] = value);
    }
    outcome.into_iter().for_each(|(key, value)| json[key] = value);
    Ok(json)
}

pub fn overview_json(overview: &Overview) -> anyhow::Result<Value> {
    let mut json = serde_json::to_value(overview)?;
    for study in
        json["studies"].as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut)
    {
        study.retain(|key, _| key != RESULT && key != "runs");
    }
    Ok(json)
}

fn cells<const N: usize>(cells: [&dyn ToString; N]) -> Vec<String> {
    cells.iter().map(|cell| printable(&cell.to_string())).collect()
}

fn shortened(reason: &str) -> String {
    let start: String = reason.chars().take_while(|&own| own != '\n').take(REASON_WIDTH).collect();
    if start.len() < reason.len() { start + "…" } else { start }
}

fn left(seconds: Option<f64>) -> String {
    seconds.map(duration).unwrap_or_default()
}

fn time(since_1970: Duration) -> String {
    humantime::format_rfc3339_seconds(
        SystemTime::UNIX_EPOCH + since_1970.min(Duration::from_secs(1 << 37)),
    )
    .to_string()
}

pub fn overview(Overview { studies, workers }: &Overview) -> String {
    let study = |own: &StudyStatus| {
        let (runs, hours) = (
            format!("{}/{}", own.finished_runs, own.total_runs),
            format!("{:.2}", own.device_hours),
        );
        let (reason, left) = (shortened(&own.reason), left(own.seconds_left));
        cells([
            &own.study,
            &own.owner,
            &own.state,
            &reason,
            &runs,
            &own.workers,
            &left,
            &hours,
            &HumanBytes(own.bytes),
        ])
    };
    let worker = |own: &WorkerStatus| {
        let (work, address) =
            (format!("{} {}", own.study, own.run), own.address.as_deref().unwrap_or("unreachable"));
        cells([
            &own.name,
            &own.state,
            &work,
            &own.model,
            &own.build,
            &address,
            &own.threads,
            &HumanBytes(own.memory_mib << 20),
        ])
    };
    let studies = match studies.is_empty() {
        true => "No study has been submitted.".into(),
        false => table(
            &["study", "owner", "state", "", "runs", "workers", "left", "device-hours", "size"],
            4,
            studies.iter().map(study),
        ),
    };
    let workers = match workers.is_empty() {
        true => "No worker is connected.".into(),
        false => table(
            &["worker", "state", "", "device", "build", "address", "threads", "memory"],
            6,
            workers.iter().map(worker),
        ),
    };
    format!("{studies}\n\n{workers}")
}

/// Leaves out the failures that are `told` elsewhere.
pub fn study(status: &StudyStatus, told: &str) -> String {
    let mut runs: Vec<_> = status.runs.iter().collect();
    if runs.len() > MOST_RUNS {
        runs.sort_by_key(|run| run.workers.is_empty() && run.state != "failed");
    }
    let row = |run: &&RunStatus| {
        let result: Value = run
            .result_json
            .as_deref()
            .and_then(|json| serde_json::from_str(json).ok())
            .unwrap_or_default();
        let labels = result["dataset"].as_object().into_iter().flat_map(Map::values);
        let dice = Vec::from_iter(
            labels.filter_map(|label| Some(format!("{:.3}", label["volume_dice"].as_f64()?))),
        )
        .join(" ");
        let (steps, loss) = (
            format!("{}/{}", run.step, run.steps),
            run.loss.map(|loss| format!("{loss:.4}")).unwrap_or_default(),
        );
        cells([
            &run.name(),
            &run.state,
            &shortened(&run.reason),
            &run.workers.join(" "),
            &steps,
            &loss,
            &left(run.seconds_left),
            &dice,
        ])
    };
    let header = ["run", "state", "", "workers", "steps", "loss", "left", "volume Dice"];
    let mut text =
        format!("{} of {}: {}", status.study, printable(&status.owner), summarise(status));
    text.extend(
        (!runs.is_empty())
            .then(|| format!("\n\n{}", table(&header, 4, runs.iter().take(MOST_RUNS).map(row)))),
    );
    text.extend(
        (runs.len() > MOST_RUNS)
            .then(|| format!("\n… and {} more, which --json lists", runs.len() - MOST_RUNS)),
    );
    let failed = runs
        .iter()
        .take(MOST_RUNS)
        .filter(|run| run.state == "failed" && !told.contains(&run.reason));
    text.extend(failed.map(|run| format!("\n\n{}: {}", run.name(), printable(&run.reason))));
    text.extend(status.report.iter().map(|page| {
        format!(
            "\n\nThe report: {page}\n`willis export {} --out DIR` fetches it, with the models.",
            status.study
        )
    }));
    text
}

pub fn log_line(line: &LogLine) -> String {
    let context = [
        line.worker.clone(),
        line.run.clone(),
        line.generation.map(|number| format!("generation {number}")),
        line.rank.map(|rank| format!("rank {rank}")),
    ];
    let context = Vec::from_iter(context.into_iter().flatten()).join(", ");
    let colon = if context.is_empty() { "" } else { ": " };
    printable(&format!(
        "{} {:>5} {context}{colon}{}",
        time(Duration::from_micros(line.time)),
        line.level,
        line.message
    ))
}

pub fn tokens(tokens: &[TokenInfo]) -> String {
    let row = |own: &TokenInfo| {
        let (created, state) = (
            time(Duration::from_millis(own.created)),
            if own.is_revoked { "revoked" } else { "valid" },
        );
        cells([&own.name, &own.user, &own.role, &created, &state, &own.data_roots.join(" ")])
    };
    table(&["token", "user", "role", "created", "state", "data roots"], 6, tokens.iter().map(row))
}
