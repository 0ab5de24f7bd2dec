//! The `willis` command: arguments and printing.

mod arguments;
mod bench;
mod data;
mod doctor;
mod logging;
mod monitoring;
mod output;
mod plan;
mod predict;
mod progress;
mod report;
mod score;
mod service;
mod signals;
mod train;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use tokio::sync::mpsc::Receiver;
use willis_proto::LogLine;

use self::arguments::{Arguments, Bench, Command};
use self::logging::LogFormat;
use self::output::{Output, printable};
use self::progress::Display;

/// Training frees and allocates the same large buffers in every step. The system's allocator
/// would hand them back to the kernel each time, and fault them in again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// How long the allocator keeps freed memory. Its own second is shorter than many a step.
const KEEP_FREED_MS: std::ffi::c_long = 60_000;
/// Up to which size it does so. Its own 32 MiB is less than most maps of a real batch.
const KEEP_FREED_KIB: std::ffi::c_long = 1 << 30;

/// The version, and a digest of the source.
const BUILD: &str = env!("WILLIS_BUILD");

/// The shell's code for a command that Ctrl-C ended.
const EXIT_INTERRUPTED: u8 = 130;

fn main() -> ExitCode {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, KEEP_FREED_MS);
    mimalloc::option_set(mimalloc::sys::mi_option_arena_purge_immediate_size, KEEP_FREED_KIB);
    let arguments = Arguments::parse();
    let is_server = matches!(&arguments.command, Command::Service(command) if command.is_server());
    let format =
        arguments.log_format.unwrap_or(if is_server { LogFormat::Text } else { LogFormat::Brief });
    let display = Display::default();
    let logs = logging::start(format, &display);
    // These threads only move messages; computing happens on others.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let outcome = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(run(arguments, format, display, logs));
        // Work that is still under way has nothing left to save.
        runtime.shutdown_background();
        outcome
    });
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if format == LogFormat::Json {
        tracing::error!("{error:#}");
    } else {
        // Unlike `eprintln!`, this does not panic when stderr is closed.
        let _ =
            writeln!(std::io::stderr(), "error: {}", printable(format!("{error:#}").trim_end()));
    }
    if error.is::<willis_coordinator::Interrupted>() {
        EXIT_INTERRUPTED.into()
    } else {
        ExitCode::FAILURE
    }
}

async fn run(
    arguments: Arguments,
    format: LogFormat,
    display: Display,
    logs: Receiver<LogLine>,
) -> anyhow::Result<()> {
    let output = if arguments.json { Output::Json } else { Output::Text };
    match arguments.command {
        Command::Demo(demo) => train::demo(demo, output, display, format, logs).await,
        Command::Train(train) => train::train(train, output, display, format, logs).await,
        Command::Phantom(phantom) => data::phantom(phantom, output).await,
        Command::Inspect(inspect) => data::inspect(inspect, output).await,
        Command::Plan(plan) => plan::plan(plan, output).await,
        Command::Report(report) => report::report(report, output).await,
        Command::Predict(predict) => predict::predict(predict, output, display).await,
        Command::Export(export) => match &export.study {
            Some(study) => service::export(study, &export, output).await,
            None => predict::export(export, output).await,
        },
        Command::Doctor(doctor) => doctor::doctor(doctor, output).await,
        Command::Score(score) => score::score(score, output).await,
        Command::Bench(Bench::Step(step)) => bench::step(step, output),
        Command::Bench(Bench::Patches(patches)) => bench::patches(patches, output),
        Command::Bench(Bench::Peak { threads }) => bench::peak(threads, output),
        Command::Bench(Bench::AllReduce(sum)) => bench::all_reduce(&sum, output),
        Command::Service(command) => service::run(command, output, display, format, logs).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "willis", &mut script);
            let script = String::from_utf8(script)?;
            output.print(&serde_json::json!({ "script": script }), || script.trim_end().into())
        }
    }
}
