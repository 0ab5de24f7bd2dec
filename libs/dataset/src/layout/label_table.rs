//! `dseg.tsv`, in which BIDS names the labels of masks. It serves lists too.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use willis_imaging::{Label, Labelling, MAX_LABELS};

use crate::table::Table;

pub(super) const NAMES: [&str; 2] = ["dseg.tsv", "dseg.csv"];
const VALUE: [&str; 2] = ["index", "value"];
const NAME: [&str; 1] = ["name"];

pub(super) fn is_named(file: &str) -> bool {
    NAMES.iter().any(|own| file.ends_with(own))
}

/// The table in the nearest folder above a mask.
pub(super) fn nearest<'a>(names: &[&'a str], mask: &str) -> Option<&'a str> {
    let depth = |name: &'a str| {
        let (folder, file) = name.split_at(name.rfind('/').map_or(0, |slash| slash + 1));
        // Its name may start with some of the mask's entities.
        let entities = NAMES.iter().find_map(|own| file.strip_suffix(own))?;
        let mut entities = entities.split_terminator('_');
        let applies = entities.all(|entity| mask.split(['/', '_']).any(|own| own == entity));
        (applies && mask.starts_with(folder)).then_some((folder.len(), name))
    };
    names.iter().copied().filter_map(depth).max().map(|own| own.1)
}

pub(super) fn parse(file: &[u8]) -> anyhow::Result<Labelling> {
    let table = Table::parse(file, |name| VALUE.contains(&name) || NAME.contains(&name))?;
    let (values, names, mut labels) =
        (table.require(&VALUE)?, table.require(&NAME)?, BTreeMap::new());
    for row in &table.rows {
        let (line, value) = (row.line, row.get(values)?.unwrap_or_default());
        let value: u16 = (value.trim_end_matches(".0").parse().ok())
            .with_context(|| format!("line {line}: {value:?} is not a whole number up to 65535"))?;
        let name = row.get(names)?.with_context(|| format!("line {line} has no name"))?;
        ensure!(labels.insert(value, name).is_none(), "line {line} names label {value} again");
    }
    plain(labels)
}

/// The labelling with these names by value, of which that for 0 is dropped.
pub(super) fn plain(names: BTreeMap<u16, impl Into<String>>) -> anyhow::Result<Labelling> {
    let labels: Vec<_> = (names.into_iter())
        .filter(|&(value, _)| value != 0)
        .map(|(value, name)| Label::new(value, name))
        .collect();
    ensure!(
        (1..=MAX_LABELS).contains(&labels.len()),
        "it names {} labels besides the background; 1 to {MAX_LABELS} are possible",
        labels.len()
    );
    Ok(Labelling { labels, ignore: None })
}
