//! `doctor`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{anyhow, ensure};
use serde::Serialize;
use serde_json::json;
use willis_dataset::available_threads;
use willis_engine::{Compute, Difference, Hardware, cuda_libraries, nccl_library};
use willis_store::{Created, Folder};
use willis_study::{Architecture, DeviceKind};

use crate::arguments::Doctor;
use crate::output::Output;

#[derive(Serialize)]
struct Check {
    name: String,
    passed: bool,
    /// What was found; after a failure, also what to do.
    detail: String,
}

impl Check {
    fn new(name: impl ToString, outcome: anyhow::Result<String>) -> Self {
        Self {
            name: name.to_string(),
            passed: outcome.is_ok(),
            detail: outcome.unwrap_or_else(|error| format!("{error:#}")),
        }
    }

    fn of(difference: Difference) -> Self {
        let detail = format!(
            "off by {:.1e}, where {:.1e} is allowed",
            difference.error, difference.tolerance
        );
        Self { passed: difference.is_tolerable(), name: difference.name, detail }
    }
}

pub async fn doctor(arguments: Doctor, output: Output) -> anyhow::Result<()> {
    let (mut checks, device) = (Vec::new(), Hardware::detect().choose(arguments.device.wish()));
    if !matches!(device, Ok(DeviceKind::Cpu)) {
        checks.extend(cuda_libraries().into_iter().map(|library| {
            Check::new(
                library.name,
                library
                    .is_present
                    .then(|| "found".into())
                    .ok_or_else(|| anyhow!("missing; {}", library.remedy)),
            )
        }));
        // One GPU needs none, and several do without it.
        checks.push(Check::new(
            "NCCL",
            Ok(match nccl_library() {
                Ok(version) => format!("version {version}"),
                Err(why) => format!("gangs will sum through the host, which is slower: {why}"),
            }),
        ));
    }
    if let Some(store) = &arguments.store {
        checks.push(Check::new("the store", try_store(store).await));
    }
    match device.and_then(|kind| Compute::open(kind, arguments.gpu, available_threads())) {
        Ok(compute) => {
            let inspected = compute
                .inspect()
                .map(|(model, bytes)| format!("{model}, with {} MiB free", bytes >> 20));
            checks.push(Check::new("the device", inspected));
            for &precision in compute.precisions() {
                let name = format!("the operations in {}", precision.name());
                checks.extend(attempt(&name, || Ok(compute.check_operations(precision))));
            }
            let fastest = compute.fastest_precision();
            for architecture in
                if arguments.model.is_empty() { Architecture::ALL.into() } else { arguments.model }
            {
                checks.extend(attempt(&format!("a step of {architecture}"), || {
                    Ok(vec![compute.check_step(architecture, fastest)?])
                }));
            }
        }
        Err(error) => checks.push(Check::new("the device", Err(error))),
    }
    output.print(&json!({ "build": crate::BUILD, "checks": checks }), || {
        let line = |own: &Check| {
            format!("\n{:4}  {}: {}", if own.passed { "ok" } else { "FAIL" }, own.name, own.detail)
        };
        format!("willis {}{}", crate::BUILD, String::from_iter(checks.iter().map(line)))
    })?;
    let failed: Vec<_> = checks.iter().filter(|own| !own.passed).map(|own| &*own.name).collect();
    ensure!(failed.is_empty(), "these checks failed: {}", failed.join(", "));
    Ok(())
}

/// Burn panics where a device refuses a kernel, and has then printed why.
fn attempt(name: &str, check: impl FnOnce() -> anyhow::Result<Vec<Difference>>) -> Vec<Check> {
    tracing::info!("trying {name}");
    match catch_unwind(AssertUnwindSafe(check)).unwrap_or_else(|_| Err(anyhow!("it panicked"))) {
        Ok(differences) => differences.into_iter().map(Check::of).collect(),
        Err(error) => vec![Check::new(name, Err(error))],
    }
}

async fn try_store(address: &str) -> anyhow::Result<String> {
    let (store, folder) =
        (Folder::open(address)?, format!("doctor-{}", willis_proto::random_name()));
    let name = format!("{folder}/trial");
    let object = store.put_object(&name, "first".into()).await?;
    let trial = async {
        let is_refused = store.create(&name, "second".into()).await? == Created::Earlier;
        ensure!(
            is_refused,
            "{store} overwrites a file where it should refuse; it needs create-only writes"
        );
        store.get_object(&object).await?;
        ensure!(
            store.list(&folder).await? == [&*name],
            "{store} does not list a file that was just written"
        );
        Ok(format!("{store} reads, lists, deletes and writes create-only"))
    };
    let outcome = trial.await;
    store.delete(&name).await?;
    store.delete_all(&folder).await?;
    outcome
}
