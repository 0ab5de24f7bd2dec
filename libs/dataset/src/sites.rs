//! Where each subject was scanned.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use willis_store::Error;

use crate::{Dataset, Layout};

const PARTICIPANTS: &str = "participants.tsv";
const USUAL_COLUMNS: [&str; 5] = ["site", "centre", "center", "cohort", "institution"];

/// By subject. Those whose site is unknown are absent.
pub type Sites = BTreeMap<String, String>;

impl Dataset {
    /// From a column of `participants.tsv`: this one, or else one with a usual name. Without
    /// either, the cohorts of ATLAS.
    pub async fn sites(&self, column: Option<&str>) -> anyhow::Result<Sites> {
        let listed = match self.folder.read(PARTICIPANTS).await {
            Err(Error::NotFound(_)) if column.is_none() => None,
            file => read(&file?, column).with_context(|| self.folder.address(PARTICIPANTS))?,
        };
        let site_of = |subject: &str| match &listed {
            Some(listed) => listed.get(subject.trim_start_matches("sub-")).cloned(),
            None if self.layout == Layout::Atlas => {
                Some(format!("R{}", subject.strip_prefix("sub-r")?.split_once('s')?.0))
            }
            None => None,
        };
        Ok(self
            .cases
            .iter()
            .filter_map(|case| Some((case.subject.clone(), site_of(&case.subject)?)))
            .collect())
    }
}

fn bare(cell: &str) -> &str {
    cell.trim().trim_matches('"')
}

/// By subject without its `sub-`; `None` if no column is wanted and none has a usual name.
fn read(file: &[u8], wanted: Option<&str>) -> anyhow::Result<Option<Sites>> {
    // TSV has no quoting, and a lone quote must not swallow the rows after it. R writes quotes all the same.
    let mut reader =
        csv::ReaderBuilder::new().delimiter(b'\t').quoting(false).flexible(true).from_reader(file);
    // Other columns may be in any encoding.
    let header: Vec<_> = reader
        .byte_headers()?
        .iter()
        .map(|name| bare(&String::from_utf8_lossy(name)).to_owned())
        .collect();
    let find = |name: &str| header.iter().position(|own| own.eq_ignore_ascii_case(name));
    let column = match wanted {
        Some(name) => Some(
            find(name).with_context(|| format!("it has no column {name:?}, only {header:?}"))?,
        ),
        None => USUAL_COLUMNS.into_iter().find_map(find),
    };
    let Some(column) = column else { return Ok(None) };
    let (ids, mut sites) = (find("participant_id").unwrap_or(0), Sites::new());
    for record in reader.byte_records() {
        let record = record?;
        let cell = |index| {
            str::from_utf8(record.get(index).unwrap_or_default()).context("it is not UTF-8 text")
        };
        let (subject, site) = (bare(cell(ids)?), bare(cell(column)?));
        ensure!(
            record.iter().skip(header.len()).all(|extra| extra.trim_ascii().is_empty()),
            "the row of {subject} has more cells than the header"
        );
        if !matches!(&*site.to_lowercase(), "" | "n/a" | "na" | "nan")
            && let Some(other) = sites
                .insert(subject.trim_start_matches("sub-").into(), site.into())
                .filter(|other| other != site)
        {
            bail!("it puts {subject} at both {other:?} and {site:?}");
        }
    }
    Ok(Some(sites))
}
