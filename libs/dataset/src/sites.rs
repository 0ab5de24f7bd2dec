//! Where each subject was scanned.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, bail};

use crate::layout::{SUBJECT, atlas_cohort};
use crate::table::{Table, column_name};
use crate::text::folded;
use crate::{Case, Dataset, Layout};

pub(crate) const SITE: [&str; 5] = ["site", "centre", "center", "cohort", "institution"];

/// By subject. Those whose site is unknown are absent.
pub type Sites = BTreeMap<String, String>;

/// The table that tells of a dataset's subjects.
#[derive(Clone, Debug)]
pub(crate) enum Participants {
    Absent,
    /// By its name in the dataset's folder.
    File(String),
    /// The dataset's own list, with the subject of each row.
    Listed {
        address: String,
        table: Table,
        subjects: Vec<String>,
    },
}

impl Dataset {
    /// From a column of the dataset's list or of `participants.tsv`: this one, or else one with a
    /// usual name. Without either, the cohorts of ATLAS.
    pub async fn sites(&self, column: Option<&str>) -> anyhow::Result<Sites> {
        let column = column.map(column_name);
        let listed = match &self.participants {
            Participants::Absent if column.is_none() => None,
            Participants::Absent => bail!("{} has no participants.tsv", self.folder),
            Participants::File(name) => of_file(&self.folder.read(name).await?, column.as_deref())
                .with_context(|| self.folder.address(name))?,
            Participants::Listed { address, table, subjects } => {
                of_rows(table, column.as_deref(), |row| Ok(Some(&subjects[row])))
                    .with_context(|| address.clone())?
            }
        };
        let site_of = |Case { id, subject, .. }: &Case| match &listed {
            Some(listed) => listed.get(&key(subject)).or(listed.get(&key(id))).cloned(),
            None if self.layout == Layout::Atlas => atlas_cohort(subject),
            None => None,
        };
        Ok(self
            .cases
            .iter()
            .filter_map(|case| Some((case.subject.clone(), site_of(case)?)))
            .collect())
    }
}

/// Tables name a subject in any letter case, and with or without its `sub-`.
fn key(subject: &str) -> String {
    folded(subject).trim_start_matches("sub-").into()
}

fn of_file(file: &[u8], column: Option<&str>) -> anyhow::Result<Option<Sites>> {
    let is_known =
        |name: &str| SUBJECT.contains(&name) || SITE.contains(&name) || column == Some(name);
    let table = Table::parse(file, is_known)?;
    let ids = table.find(&["participant_id"])?.or(table.find(&SUBJECT)?).unwrap_or(0);
    of_rows(&table, column, |row| table.rows[row].get(ids))
}

/// By [`key`]; `None` if no column is wanted and none has a usual name.
fn of_rows<'a>(
    table: &Table,
    column: Option<&str>,
    subject_of: impl Fn(usize) -> anyhow::Result<Option<&'a str>>,
) -> anyhow::Result<Option<Sites>> {
    let column = match column {
        Some(name) => Some(table.require(&[name])?),
        None => table.find(&SITE)?,
    };
    let Some(column) = column else { return Ok(None) };
    let (mut sites, mut spellings) = (Sites::new(), HashMap::new());
    for (index, row) in table.rows.iter().enumerate() {
        let Some((subject, site)) = subject_of(index)?.zip(row.get(column)?) else { continue };
        let site = *spellings.entry(folded(site)).or_insert(site);
        if let Some(other) = sites.insert(key(subject), site.into()).filter(|other| other != site) {
            bail!("line {}: it puts {subject} at both {other:?} and {site:?}", row.line);
        }
    }
    Ok(Some(sites))
}
