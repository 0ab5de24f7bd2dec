//! Logs, on stderr. Those that concern a study also go to its coordinator.

use std::fmt::Debug;
use std::io::Write;

use tokio::sync::mpsc;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber, span};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer};
use willis_proto::LogLine;

use crate::output::printable;
use crate::progress::Display;

/// Lines that may wait for the coordinator. More are dropped.
const BACKLOG: usize = 1000;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    /// The level, the run and the message
    Brief,
    /// With the time, study, run, generation and rank
    Text,
    /// The same as one object a line
    Json,
}

/// Logs as much as `WILLIS_LOG` asks, and returns the lines that concern a study.
pub fn start(format: LogFormat, display: &Display) -> mpsc::Receiver<LogLine> {
    let (sender, receiver) = mpsc::channel(BACKLOG);
    let full = || {
        let writer = display.clone();
        // Ctrl-C also ends a `tee` that reads the log, and reporting that would panic mid-save.
        tracing_subscriber::fmt::layer()
            .with_writer(move || writer.clone())
            .with_ansi(false)
            .with_target(false)
            .log_internal_errors(false)
    };
    let full = match format {
        LogFormat::Brief => None,
        LogFormat::Text => Some(full().boxed()),
        LogFormat::Json => Some(full().json().flatten_event(true).with_current_span(false).boxed()),
    };
    tracing_subscriber::registry()
        .with(EnvFilter::try_from_env("WILLIS_LOG").unwrap_or_else(|_| "warn,willis=info".into()))
        .with(Lines { sender, brief: full.is_none().then(|| display.clone()) })
        .with(full)
        .init();
    receiver
}

/// Makes a [`LogLine`] of each event and its spans.
struct Lines {
    sender: mpsc::Sender<LogLine>,
    brief: Option<Display>,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Lines {
    fn on_new_span(&self, attributes: &span::Attributes, id: &span::Id, context: Context<S>) {
        let Some(span) = context.span(id) else { return };
        let mut fields: Fields =
            span.parent().and_then(|parent| parent.extensions().get().cloned()).unwrap_or_default();
        attributes.record(&mut fields);
        span.extensions_mut().insert(fields);
    }

    fn on_event(&self, event: &Event, context: Context<S>) {
        let mut fields: Fields = context
            .event_span(event)
            .and_then(|span| span.extensions().get().cloned())
            .unwrap_or_default();
        event.record(&mut fields);
        let (level, line) = (*event.metadata().level(), fields.0);
        if let Some(mut display) = self.brief.clone() {
            let run = line.run.as_ref().map_or(String::new(), |run| format!("{run}: "));
            // In one write, as workers share the terminal. Nobody may be reading it.
            let _ = display
                .write_all(format!("{level:>5} {run}{}\n", printable(&line.message)).as_bytes());
        }
        if level <= Level::INFO && !line.study.is_empty() {
            let _ = self.sender.try_send(LogLine { level: level.to_string(), ..line });
        }
    }
}

#[derive(Clone, Default)]
struct Fields(LogLine);

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, text: &str) {
        match field.name() {
            "message" => self.0.message = text.into(),
            "study" => self.0.study = text.into(),
            "run" => self.0.run = Some(text.into()),
            "generation" => self.0.generation = text.parse().ok(),
            "rank" => self.0.rank = text.parse().ok(),
            _ => {}
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
