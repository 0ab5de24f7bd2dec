//! The study file, as written.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use willis_dataset::{check_legible, decode_text};
use willis_store::resolve_address;

use crate::settings::Keys;
use crate::spelling;

const MAX_BYTES: u64 = 1 << 20;

/// A study file's text, and what its paths mean.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// As written.
    pub text: String,
    /// Where relative paths start.
    pub base: PathBuf,
    /// What `~` stands for.
    pub home: Option<PathBuf>,
}

impl Origin {
    /// Reads a file of this user.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        check_size(std::fs::metadata(path)?.len())?;
        let text = decode_text(&std::fs::read(path)?).into_owned();
        for (number, line) in (1..).zip(text.lines()) {
            check_legible(line).with_context(|| format!("line {number}"))?;
        }
        let base = std::path::absolute(path)?.parent().unwrap_or(path).into();
        Ok(Self { text, base, home: std::env::home_dir() })
    }
}

fn check_size(bytes: u64) -> anyhow::Result<()> {
    ensure!(bytes <= MAX_BYTES, "it has {bytes} bytes; a study file has at most {MAX_BYTES}");
    Ok(())
}

/// A parsed study file. Unknown keys and wrong types are already refused.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StudyFile {
    pub(crate) name: String,
    pub(crate) data: Data,
    #[serde(default)]
    pub(crate) split: Split,
    #[serde(default)]
    pub(crate) score: Score,
    #[serde(default)]
    pub(crate) train: Keys,
    #[serde(default, rename = "model")]
    pub(crate) models: Vec<Keys>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Data {
    pub path: String,
    pub test: Option<String>,
    pub channels: Option<Vec<String>>,
    pub site: Option<String>,
    #[serde(default)]
    pub exclude: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Split {
    pub folds: Option<Folds>,
    pub counts: Option<[usize; 3]>,
    pub file: Option<String>,
    pub hold_out: Option<Vec<String>>,
    pub stratify: Option<Stratify>,
    pub run: Option<Vec<usize>>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Stratify {
    #[serde(alias = "lesion-volume", alias = "lesion_volume")]
    Volume,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "kebab-case", expecting = "a number of folds, \"all\" or \"sites\"")]
pub(crate) enum Folds {
    All,
    Sites,
    #[serde(untagged)]
    Count(usize),
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Score {
    pub labels: Option<Vec<u16>>,
    #[serde(default)]
    pub exclude: Vec<String>,
}

impl StudyFile {
    /// Parses a study file's text.
    pub fn parse(Origin { text, base, home }: &Origin) -> anyhow::Result<Self> {
        check_size(text.len() as u64)?;
        let mut file: Self = spelling::parse(text)?;
        let tables = file.models.iter_mut().chain([&mut file.train]);
        let inits = tables
            .flat_map(|keys| [&mut keys.init, &mut keys.predictions, &mut keys.test_predictions])
            .flatten();
        for address in inits
            .chain([&mut file.data.path])
            .chain(&mut file.data.test)
            .chain(&mut file.split.file)
        {
            *address = resolve_address(address, base, home.as_deref());
        }
        Ok(file)
    }

    /// The study's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The dataset's path or URL.
    pub fn data_address(&self) -> &str {
        &self.data.path
    }
}
