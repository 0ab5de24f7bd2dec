//! The command line of the service and its client.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Subcommand};
use willis_proto::Role;

use crate::arguments::{Device, count};
use crate::monitoring::{Tracking, Web};

#[derive(Subcommand)]
pub enum Command {
    /// Serve a cluster: take studies, and deal them to workers
    Coordinator(Coordinator),
    /// Work for a coordinator, with the token in WILLIS_TOKEN
    Worker(Worker),
    /// Run or resume one study, with workers that Slurm or Kubernetes starts
    Job(Job),
    /// Create, list and revoke a cluster's tokens
    #[command(subcommand)]
    Token(Token),
    /// Start a study on a coordinator, or add to it
    Submit(Submit),
    /// Show a coordinator's studies and workers, or one study's runs
    Status(Status),
    /// Show a study's log
    Logs(Logs),
    /// Save and stop a study's runs
    Cancel(Study),
    /// Take up a cancelled study, or try its failed runs again
    Resume(Study),
    /// Remove a study that is not running, with its models and reports
    Delete(Study),
    /// Remove the prepared cases and leftovers that no study needs
    Gc(Gc),
    /// Take a worker's device back until it is undrained
    Drain(Drain),
    /// Let a drained worker work again
    Undrain(Named),
}

impl Command {
    pub fn is_server(&self) -> bool {
        matches!(self, Self::Coordinator(_) | Self::Worker(_) | Self::Job(_))
    }
}

#[derive(Args)]
pub struct Remote {
    /// The coordinator's URL; the token is read from WILLIS_TOKEN or WILLIS_TOKEN_FILE
    #[arg(long, value_name = "URL", env = "WILLIS_COORDINATOR")]
    pub coordinator: Option<String>,
}

#[derive(Args)]
pub struct SecretSource {
    /// The cluster's secret, unless WILLIS_SECRET holds it [default: ~/.config/willis/secret]
    #[arg(long, value_name = "FILE", env = "WILLIS_SECRET_FILE")]
    pub secret_file: Option<PathBuf>,
}

#[derive(Args)]
pub struct Coordinator {
    /// Where all state goes; workers need it at the same path or URL
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub store: String,
    /// A folder or bucket that studies may read; repeat it for more
    #[arg(long, value_name = "DATA", required = true, value_parser = NonEmptyStringValueParser::new())]
    pub data_root: Vec<String>,
    /// For gRPC, with TLS unless it is on loopback
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7457", value_parser = socket)]
    pub listen: SocketAddr,
    #[command(flatten)]
    pub secret: SecretSource,
    #[command(flatten)]
    pub web: Web,
    #[command(flatten)]
    pub tracking: Tracking,
}

#[derive(Args)]
pub struct Job {
    /// The study file; its paths must mean the same on the workers
    #[arg(value_name = "STUDY.toml")]
    pub study: PathBuf,
    /// Where all state goes; workers need it at the same path or URL
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub store: String,
    /// Where the study's relative paths start [default: its file's folder]
    #[arg(long, value_name = "DATA")]
    pub base: Option<PathBuf>,
    /// For its workers, with TLS unless it is on loopback
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7457", value_parser = socket)]
    pub listen: SocketAddr,
    /// Fail after so long without a worker that can do what is left
    #[arg(long, value_name = "TIME", default_value = "15m", value_parser = humantime::parse_duration)]
    pub patience: Duration,
    #[command(flatten)]
    pub secret: SecretSource,
    #[command(flatten)]
    pub tracking: Tracking,
}

#[derive(Args)]
pub struct Worker {
    #[command(flatten)]
    pub remote: Remote,
    /// What status and drain call it [default: the host's name, and for a GPU its index]
    #[arg(long, value_parser = name)]
    pub name: Option<String>,
    /// What to compute on
    #[arg(long, default_value = "auto")]
    pub device: Device,
    /// Which GPU
    #[arg(long, value_name = "INDEX", default_value_t = 0)]
    pub gpu: usize,
    /// Keep so many workers running, on the GPUs from --gpu on; they divide the threads and the cache
    #[arg(long, value_name = "N", value_parser = count(256), conflicts_with = "listen")]
    pub processes: Option<usize>,
    /// As a task of srun: take the name, GPU and threads from Slurm's environment
    #[arg(long, conflicts_with = "gpu")]
    pub slurm: bool,
    /// Threads [default: all cores]
    #[arg(long, value_name = "N", value_parser = count(1024))]
    pub threads: Option<usize>,
    /// The most memory that it may take on its device, in GiB [default: what is free]
    #[arg(long, value_name = "G", value_parser = bytes)]
    pub memory_gb: Option<u64>,
    /// The most that its copies of cases may take in TMPDIR, in GiB
    #[arg(long, value_name = "G", default_value = "50", value_parser = bytes)]
    pub cache_gb: u64,
    /// Where it listens for other workers [default: any port, on the interface that leads to the coordinator]
    #[arg(long, value_name = "ADDR", value_parser = socket)]
    pub listen: Option<SocketAddr>,
    /// Where they reach it, if that is another address
    #[arg(long, value_name = "HOST:PORT", requires = "listen", value_parser = host_and_port)]
    pub advertise: Option<String>,
    /// Leave when stdin closes, as the workers of `train` do
    #[arg(long, hide = true)]
    pub attached: bool,
}

#[derive(Subcommand)]
pub enum Token {
    /// Print a new token
    Create(CreateToken),
    /// List the tokens that the coordinator has seen
    List(Administration),
    /// Refuse the tokens of a name or a user that were created so far
    Revoke(RevokeToken),
    /// Print the coordinator's TLS certificate, for other gRPC clients
    Certificate(SecretSource),
}

#[derive(Args)]
pub struct Administration {
    #[command(flatten)]
    pub remote: Remote,
    #[command(flatten)]
    pub secret: SecretSource,
}

#[derive(Args)]
pub struct CreateToken {
    /// worker, viewer, submitter or admin
    #[arg(long)]
    pub role: Role,
    /// Whose it is
    #[arg(long, value_name = "NAME", value_parser = name)]
    pub user: String,
    /// By which it is listed and revoked [default: USER-ROLE]
    #[arg(long, value_parser = name)]
    pub name: Option<String>,
    /// Let its studies read only this part of the coordinator's data roots; repeat it for more
    #[arg(long, value_name = "DATA", value_parser = NonEmptyStringValueParser::new())]
    pub data_root: Vec<String>,
    /// Write it to this file, for its owner alone, instead of printing it
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    #[command(flatten)]
    pub administration: Administration,
}

#[derive(Args)]
pub struct RevokeToken {
    /// The tokens' name
    #[arg(required_unless_present = "user", conflicts_with = "user", value_parser = name)]
    pub name: Option<String>,
    /// Instead: all of this user's
    #[arg(long, value_name = "NAME", value_parser = name)]
    pub user: Option<String>,
    #[command(flatten)]
    pub administration: Administration,
}

#[derive(Args)]
pub struct Submit {
    /// The study file; its paths must mean the same on the coordinator and the workers
    #[arg(value_name = "STUDY.toml")]
    pub study: PathBuf,
    /// Follow the study, and end with its outcome
    #[arg(long)]
    pub wait: bool,
    /// Submit nothing, but print a Job that does so and waits, for `kubectl apply -f -`
    #[arg(long)]
    pub kubernetes: bool,
    /// Do as that Job: wait for the coordinator, start relative paths at its first data root, and follow
    #[arg(long, hide = true)]
    pub as_job: bool,
    #[command(flatten)]
    pub remote: Remote,
    #[command(flatten)]
    pub job: Kubernetes,
}

#[derive(Args)]
#[command(next_help_heading = "With --kubernetes")]
pub struct Kubernetes {
    /// The Helm release
    #[arg(long, value_name = "NAME", default_value = "willis", requires = "kubernetes")]
    pub release: String,
    /// The Job's image
    #[arg(long, default_value = concat!("localhost/willis:", env!("CARGO_PKG_VERSION")), requires = "kubernetes")]
    pub image: String,
    /// The Secret with which to pull it
    #[arg(long, value_name = "NAME", requires = "kubernetes")]
    pub pull_secret: Option<String>,
    /// Who owns the study; the Job makes this user's token from the release's secret
    #[arg(long, value_name = "NAME", default_value = "kubernetes", value_parser = name, requires = "kubernetes")]
    pub user: String,
    /// Instead: a Secret that has a token under the key `token`
    #[arg(long, value_name = "NAME", requires = "kubernetes", conflicts_with = "user")]
    pub token_secret: Option<String>,
}

#[derive(Args)]
pub struct Status {
    /// A study's name, or its .toml file
    pub study: Option<String>,
    /// Keep it up to date; with a study, end with its outcome
    #[arg(long)]
    pub watch: bool,
    #[command(flatten)]
    pub remote: Remote,
}

#[derive(Args)]
pub struct Study {
    /// The study's name, or its .toml file
    pub study: String,
    #[command(flatten)]
    pub remote: Remote,
}

#[derive(Args)]
pub struct Logs {
    #[command(flatten)]
    pub study: Study,
    /// Go on until the study ends
    #[arg(long, short)]
    pub follow: bool,
}

#[derive(Args)]
pub struct Gc {
    /// Only say how much that is
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub remote: Remote,
}

#[derive(Args)]
pub struct Named {
    /// The worker's name, as status shows it
    pub worker: String,
    #[command(flatten)]
    pub remote: Remote,
}

#[derive(Args)]
pub struct Drain {
    #[command(flatten)]
    pub worker: Named,
    /// Return at once, without waiting for its device to be free
    #[arg(long)]
    pub no_wait: bool,
}

pub fn socket(text: &str) -> Result<SocketAddr, &'static str> {
    text.replacen("localhost:", "127.0.0.1:", 1)
        .parse()
        .or(Err("give an IP address and a port, like 0.0.0.0:7457"))
}

fn host_and_port(text: &str) -> Result<String, &'static str> {
    let is_whole = text.rsplit_once(':').is_some_and(|(host, port)| {
        !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok_and(|port| port > 0)
    });
    is_whole.then(|| text.into()).ok_or("give a host and a port, like gpu1.lab:7458")
}

fn name(text: &str) -> Result<String, &'static str> {
    let is_plain =
        (1..=100).contains(&text.len()) && text.trim() == text && !text.contains(char::is_control);
    is_plain
        .then(|| text.into())
        .ok_or("give 1 to 100 printable characters, without space around them")
}

fn bytes(gibibytes: &str) -> Result<u64, &'static str> {
    let amount = gibibytes.parse::<f64>().ok().filter(|amount| amount.is_finite() && *amount > 0.0);
    amount.map(|amount| (amount * f64::from(1 << 30)) as u64).ok_or("give a number above 0")
}
