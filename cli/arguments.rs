//! The command line.

use std::path::PathBuf;

use clap::builder::{NonEmptyStringValueParser, RangedU64ValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum};
use willis_dataset::Layout;
use willis_dataset::phantom::Lesions;
use willis_imaging::Connectivity;
use willis_study::plan::{DEFAULT_GPU_MEMORY_GB, GPU_MEMORY_GB};
use willis_study::{Architecture, DeviceKind, Encoder};

use crate::data::Inspect;
use crate::logging::LogFormat;
use crate::monitoring::{Tracking, Web};
use crate::service;

/// Trains and compares medical image segmentation networks.
///
/// Data and stores are folders, or s3://, gs:// or az:// URLs.
#[derive(Parser)]
#[command(name = "willis", version = crate::BUILD)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as one JSON document
    #[arg(long, global = true)]
    pub json: bool,
    /// The form of log lines [default: text for coordinator, worker and job, else brief]
    #[arg(long, global = true, env = "WILLIS_LOG_FORMAT")]
    pub log_format: Option<LogFormat>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Train a small U-Net on generated scans with two workers, and score it
    Demo(Demo),
    /// Write a synthetic dataset
    Phantom(Phantom),
    /// List a dataset's cases and all their problems
    Inspect(Inspect),
    /// Show what the nnunet recipe chooses for a dataset, and why
    Plan(Plan),
    /// Run or resume a study on this machine
    Train(Train),
    /// Write a finished study's comparison as HTML, LaTeX, CSV and JSON
    Report(Report),
    /// Segment new scans
    Predict(Predict),
    /// Fetch a study's results from a coordinator, or write a model as a bundle that needs no other file
    Export(Export),
    /// Score any tool's masks
    Score(Score),
    /// Check this machine's device, its libraries and a store
    Doctor(Doctor),
    /// Measure speed
    #[command(subcommand)]
    Bench(Bench),
    #[command(flatten)]
    Service(service::Command),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct Demo {
    /// Where the scans and results go [default: a new temporary folder]
    #[arg(long)]
    pub store: Option<String>,
    /// What to compute on
    #[arg(long, default_value = "cpu")]
    pub device: Device,
    #[command(flatten)]
    pub watching: Watching,
}

#[derive(Args)]
pub struct Phantom {
    /// An empty or new folder
    #[arg(value_name = "DIR")]
    pub folder: String,
    /// The number of cases
    #[arg(long, value_name = "N")]
    pub cases: usize,
    /// isles, atlas, decathlon, crossmoda, nnunet, bids or list
    #[arg(long, default_value = "isles")]
    pub layout: Layout,
    /// mixed, or embolic: tiny, scattered and sometimes absent
    #[arg(long, default_value = "mixed")]
    pub lesions: Lesions,
    /// Chooses the anatomy, the lesions and the noise
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Voxels along the three axes [default: 56x64x32]
    #[arg(long, value_parser = sides)]
    pub shape: Option<Sides>,
}

#[derive(Args)]
pub struct Plan {
    /// The dataset
    #[arg(required_unless_present = "fingerprint", conflicts_with = "fingerprint")]
    pub data: Option<String>,
    /// Its channels, separated by commas [default: those that a study uses by default]
    #[arg(long, value_delimiter = ',', conflicts_with = "fingerprint")]
    pub channels: Vec<String>,
    /// Instead of a dataset: nnU-Net's dataset_fingerprint.json
    #[arg(long, value_name = "FILE", requires = "dataset_json")]
    pub fingerprint: Option<String>,
    /// With it: nnU-Net's dataset.json
    #[arg(long, value_name = "FILE", requires = "fingerprint")]
    pub dataset_json: Option<String>,
    /// The memory that patch and batch should fill
    #[arg(long, value_name = "G", default_value_t = DEFAULT_GPU_MEMORY_GB, value_parser = gigabytes)]
    pub gpu_memory_gb: f64,
    /// plain or residual
    #[arg(long, default_value = "plain")]
    pub encoder: Encoder,
}

#[derive(Args)]
pub struct Report {
    /// The study's name, or its .toml file
    pub study: String,
    /// The store that it ran in
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub store: String,
    /// Where the files go
    #[arg(long, value_name = "DIR", value_parser = NonEmptyStringValueParser::new())]
    pub out: String,
    /// Leave out the pictures of scans
    #[arg(long)]
    pub no_images: bool,
}

#[derive(Args)]
pub struct ModelChoice {
    /// The folds to average, separated by commas [default: all]
    #[arg(long, value_delimiter = ',')]
    pub folds: Vec<usize>,
    /// Keep every component that the network finds
    #[arg(long)]
    pub no_post_processing: bool,
}

#[derive(Args)]
pub struct Predict {
    /// A bundle, a model's folder in a store, or an nnU-Net results folder
    #[arg(long, value_name = "BUNDLE")]
    pub model: String,
    #[command(flatten)]
    pub choice: ModelChoice,
    /// Where the masks and lesions.csv go
    #[arg(long, value_name = "DIR", value_parser = NonEmptyStringValueParser::new())]
    pub out: String,
    /// NIfTI files, or folders of them
    #[arg(value_name = "INPUT", required = true, value_parser = NonEmptyStringValueParser::new())]
    pub inputs: Vec<String>,
    /// Also write each label's probabilities
    #[arg(long)]
    pub probabilities: bool,
    /// What the files' names call the model's channels, in its order, separated by commas
    #[arg(long, value_delimiter = ',', value_parser = NonEmptyStringValueParser::new())]
    pub channels: Option<Vec<String>>,
    /// What to compute on
    #[arg(long, default_value = "auto")]
    pub device: Device,
    /// Threads [default: all cores]
    #[arg(long, value_name = "N", value_parser = count(1024))]
    pub threads: Option<usize>,
}

#[derive(Args)]
pub struct Export {
    /// A coordinator's study, by its name or its .toml file
    #[arg(required_unless_present = "model", conflicts_with_all = ["model", "folds", "no_post_processing"])]
    pub study: Option<String>,
    #[command(flatten)]
    pub remote: service::Remote,
    /// Instead: a bundle, a model's folder in a store, or an nnU-Net results folder
    #[arg(long, value_name = "BUNDLE")]
    pub model: Option<String>,
    #[command(flatten)]
    pub choice: ModelChoice,
    /// Where the files go; none is overwritten
    #[arg(long, value_name = "DIR", value_parser = NonEmptyStringValueParser::new())]
    pub out: String,
}

#[derive(Args)]
pub struct Train {
    /// The study file
    #[arg(value_name = "STUDY.toml")]
    pub study: PathBuf,
    /// Where prepared data, checkpoints and results go
    #[arg(long, required_unless_present = "dry_run", value_parser = NonEmptyStringValueParser::new())]
    pub store: Option<String>,
    #[command(flatten)]
    pub resources: Resources,
    /// Check the study and its data, and print what would be trained
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub watching: Watching,
}

#[derive(Args)]
pub struct Watching {
    /// Keep the dashboard up after the study has ended, until Ctrl-C
    #[arg(long, help_heading = "Monitoring")]
    pub stay: bool,
    #[command(flatten)]
    pub web: Web,
    #[command(flatten)]
    pub tracking: Tracking,
}

#[derive(Args)]
pub struct Resources {
    /// Worker processes [default: one per GPU, or one]
    #[arg(long, value_name = "N", value_parser = count(256))]
    pub workers: Option<usize>,
    /// Threads of each worker [default: an equal share of the cores]
    #[arg(long, value_name = "N", value_parser = count(1024))]
    pub threads: Option<usize>,
    /// What to compute on
    #[arg(long, default_value = "auto")]
    pub device: Device,
}

#[derive(Args)]
pub struct Score {
    /// A folder of true masks, a dataset, or a list of cases
    #[arg(long, value_name = "DIR")]
    pub truth: String,
    /// A folder of predicted masks with the same names
    #[arg(long, value_name = "DIR")]
    pub prediction: String,
    /// Leave out true masks without a prediction, as when scoring one fold
    #[arg(long)]
    pub only_predicted: bool,
    /// The neighbours that join voxels into one lesion: 26, or 6 as in the ATLAS challenge
    #[arg(long, default_value = "26", value_parser = clap::value_parser!(u8).try_map(Connectivity::try_from))]
    pub connectivity: Connectivity,
    /// The labels, separated by commas; any other is an error [default: a dataset's, or all found]
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..))]
    pub labels: Option<Vec<u16>>,
}

#[derive(Args)]
pub struct Doctor {
    /// What to check
    #[arg(long, default_value = "auto")]
    pub device: Device,
    /// Which GPU
    #[arg(long, value_name = "INDEX", default_value_t = 0)]
    pub gpu: usize,
    /// The architectures to take a step of, separated by commas [default: all]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub model: Vec<Architecture>,
    /// Also write, read and delete a small file there
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub store: Option<String>,
}

#[derive(Subcommand)]
pub enum Bench {
    /// Time forward, loss, backward and update on a random batch
    Step(BenchStep),
    /// Time the cutting and augmenting of nnU-Net's patches, on one thread
    Patches(BenchPatches),
    /// Measure the most multiply-adds that the processor does in a second
    Peak {
        /// Threads [default: all cores]
        #[arg(long, value_name = "N", value_parser = count(1024))]
        threads: Option<usize>,
    },
    /// Time the sum of a buffer over a ring on loopback
    AllReduce(BenchAllReduce),
}

#[derive(Args)]
pub struct BenchStep {
    /// The architecture
    #[arg(long, value_name = "NAME")]
    pub model: Architecture,
    /// What to compute on
    #[arg(long, default_value = "auto")]
    pub device: Device,
    /// The arithmetic
    #[arg(long, default_value = "auto", value_parser = ["auto", "f32", "bf16"])]
    pub precision: String,
    /// Samples in a step
    #[arg(long, value_name = "N", default_value_t = 2)]
    pub batch: usize,
    /// The sides of a sample [default: 224x224, or 128x128x64 in 3D]
    #[arg(long, value_parser = sides)]
    pub size: Option<Sides>,
    /// Threads [default: all cores]
    #[arg(long, value_name = "N", value_parser = count(1024))]
    pub threads: Option<usize>,
    /// Timed steps, after three that are not
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = count(1_000_000))]
    pub steps: usize,
    /// Time only the forward pass, as prediction takes it
    #[arg(long, conflicts_with = "precision")]
    pub infer: bool,
}

#[derive(Args)]
pub struct BenchPatches {
    /// The two or three sides of a patch
    #[arg(long, value_parser = sides, default_value = "128x128x128")]
    pub size: Sides,
    /// Patches to cut
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = count(1_000_000))]
    pub count: usize,
}

#[derive(Args)]
pub struct BenchAllReduce {
    /// The members of the ring
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = RangedU64ValueParser::<usize>::new().range(2..=64))]
    pub workers: usize,
    /// The size of the buffer, in MiB
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count(4096))]
    pub megabytes: usize,
    /// Round the values to bf16 on their way
    #[arg(long)]
    pub bf16: bool,
    /// Timed sums, after three that are not
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = count(1_000_000))]
    pub steps: usize,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Device {
    Auto,
    Cpu,
    Cuda,
}

impl Device {
    pub fn wish(self) -> Option<DeviceKind> {
        match self {
            Self::Auto => None,
            Self::Cpu => Some(DeviceKind::Cpu),
            Self::Cuda => Some(DeviceKind::Cuda),
        }
    }
}

pub fn count(limit: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=limit)
}

fn gigabytes(text: &str) -> Result<f64, String> {
    let memory = text.parse().ok().filter(|memory| GPU_MEMORY_GB.contains(memory));
    memory.ok_or(format!("give a number within {GPU_MEMORY_GB:?}"))
}

/// A name of its own, or clap would take a `Vec` for a repeated flag.
type Sides = Vec<usize>;

fn sides(text: &str) -> Result<Sides, &'static str> {
    text.split(['x', 'X'])
        .map(|side| side.parse().or(Err("give whole numbers joined by x, like 64x64")))
        .collect()
}
