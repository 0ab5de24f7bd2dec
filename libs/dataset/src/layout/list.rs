//! A CSV or TSV file with a row for each case, whose files may lie anywhere and have any names.

use std::collections::HashMap;

use anyhow::{Context, bail, ensure};
use willis_imaging::{Labelling, nifti_stem};
use willis_store::{Error, Folder, Roots};

use super::{
    Case, Dataset, Incomplete, Layout, UNNAMED_LABEL, Unlabelled, bids_subject, check_id,
    label_table,
};
use crate::inputs::{folder_and_stem, unique_names};
use crate::sites::{Participants, SITE};
use crate::table::{Row, Table};
use crate::text::folded;
use crate::volume_file::header_name;
use crate::{Problem, Source};

const IMAGE: &str = "image";
const MASK: [&str; 4] = ["mask", "segmentation", "seg", "label"];
const ID: [&str; 3] = ["case", "case_id", "id"];
pub(crate) const SUBJECT: [&str; 6] =
    ["subject", "subject_id", "participant_id", "participant", "patient", "patient_id"];

/// Where a list has what.
struct Columns {
    /// With their channels' names.
    images: Vec<(String, usize)>,
    mask: usize,
    subject: Option<usize>,
    id: Option<usize>,
}

/// What a row says. Files are full addresses.
struct Entry {
    images: Vec<(String, String)>,
    mask: Option<String>,
}

pub(super) async fn open(address: &str, roots: &Roots) -> anyhow::Result<Dataset> {
    let (base, name) = address.rsplit_once('/').unwrap_or((".", address));
    let base = roots.open(&format!("{base}/"))?;
    let (file, address) = (base.read(name).await?, base.address(name));
    let mut labelling = Labelling::numbered(&[UNNAMED_LABEL]);
    for name in label_table::NAMES.into_iter().rev() {
        match base.read(name).await {
            Err(Error::NotFound(_)) => {}
            file => labelling = label_table::parse(&file?).with_context(|| base.address(name))?,
        }
    }
    read(&file, &address, &base, labelling, roots).context(address)
}

fn read(
    file: &[u8],
    address: &str,
    base: &Folder,
    labelling: Labelling,
    roots: &Roots,
) -> anyhow::Result<Dataset> {
    let mut table = Table::parse(file, |name| is_known(without_kind(name)))?;
    table.header.cells.iter_mut().for_each(|name| *name = without_kind(name).into());
    let columns = Columns::of(&table)?;
    let entries: Vec<_> = table.rows.iter().map(|row| columns.entry(row, base)).collect();
    let parent = common_folder(entries.iter().flatten().flat_map(Entry::files))?;
    let parent = parent.map_or(base.address(""), String::from);
    let channels = columns.images.iter().map(|own| own.0.clone()).collect();
    let mut dataset = Dataset::new(&roots.open(&parent)?, Layout::List, channels, labelling);

    // A case without an id is named after its first image.
    let key = |(row, entry): (&Row, &anyhow::Result<Entry>)| match entry {
        Ok(entry) => {
            let (folder, stem) = folder_and_stem(&entry.images[0].1);
            (folder.get(parent.len()..).unwrap_or_default().to_owned(), stem.to_owned())
        }
        Err(_) => (String::new(), format!("line-{}", row.line)),
    };
    let keys: Vec<_> = table.rows.iter().zip(&entries).map(key).collect();
    let keys: Vec<_> = keys.iter().map(|(folder, stem)| (&**folder, stem.clone())).collect();
    let names = unique_names(keys.iter().collect());

    let (mut lines, mut spellings, mut subjects) = (HashMap::new(), HashMap::new(), Vec::new());
    for ((row, entry), name) in table.rows.iter().zip(entries).zip(names) {
        let cell = |column: Option<usize>| column.map_or(Ok(None), |column| row.get(column));
        let (id, stated) = (cell(columns.id)?.map_or(name, String::from), cell(columns.subject)?);
        // An id has only as much of its path as makes it unique.
        let in_path = entry.as_ref().ok().and_then(|own| {
            own.images[0].1[parent.len()..].rsplit('/').skip(1).find_map(bids_subject)
        });
        let subject = stated.or(bids_subject(&id)).or(in_path).unwrap_or(&id);
        // Two spellings of one person must not end on both sides of a fold.
        let subject = spellings.entry(folded(subject)).or_insert(subject.to_owned()).clone();
        subjects.push(subject.clone());
        let checked = entry.and_then(|entry| {
            ensure!(stated.is_some() || columns.subject.is_none(), "it names no subject");
            check_id(&id)?;
            // Some file systems ignore case, and each case gets a file of its name.
            for own in
                entry.files().map(String::from).chain([format!("case {}", id.to_lowercase())])
            {
                if let Some(line) = lines.insert(own.clone(), row.line) {
                    bail!("it names {own}, as line {line} does already");
                }
            }
            Ok(entry)
        });
        let relative = |file: &str| file[parent.len()..].to_owned();
        match checked {
            Ok(Entry { images, mask: Some(mask) }) => {
                let source =
                    |(channel, file): (_, String)| (channel, Source::whole(relative(&file)));
                let images = images.into_iter().map(source).collect();
                dataset.cases.push(Case { id, subject, images, mask: relative(&mask) });
            }
            Ok(entry) => {
                let files = entry.files().map(relative).collect();
                dataset.unlabelled.push(Unlabelled { id, subject, files });
            }
            Err(error) => {
                let problem = Problem::new(address, format!("line {} ({id}): {error:#}", row.line));
                dataset.incomplete.push(Incomplete { id, subject, problem });
            }
        }
    }
    dataset.participants = Participants::Listed { address: address.into(), table, subjects };
    Ok(dataset)
}

/// `mask` for `mask_path`.
fn without_kind(column: &str) -> &str {
    let kinds = ["_path", "_file", "_filename", "_file_name"];
    kinds.iter().find_map(|kind| column.strip_suffix(kind)).unwrap_or(column)
}

fn is_known(column: &str) -> bool {
    channel(column).is_some() || [&MASK[..], &ID, &SUBJECT, &SITE].concat().contains(&column)
}

fn channel(column: &str) -> Option<&str> {
    column.strip_prefix("image_").or((column == IMAGE).then_some(IMAGE))
}

fn is_volume(path: &str) -> bool {
    nifti_stem(path).is_some() || header_name(path).is_some()
}

/// Whether it ends as a file's name does, or has folders, unlike `3.5` and `n/a`.
fn is_other_file(cell: &str) -> bool {
    let is_ending =
        |own: &str| (2..=5).contains(&own.len()) && own.chars().all(char::is_alphabetic);
    cell.rsplit_once('.').is_some_and(|own| is_ending(own.1))
        || cell.matches(['/', '\\']).count() > 1 && cell.contains(char::is_alphabetic)
}

impl Columns {
    fn of(table: &Table) -> anyhow::Result<Self> {
        let (Row { line, cells: header }, mut images) = (&table.header, Vec::new());
        // Unlike `image_flair`, `image_quality` is no channel. Other formats count, to be refused by name.
        let has_volumes = |column: usize| {
            let mut cells = table.rows.iter().filter_map(|row| row.cells.get(column));
            cells.any(|own| is_volume(own) || is_other_file(own))
        };
        for (column, name) in header.iter().enumerate() {
            if let Some(channel) = channel(name).filter(|_| has_volumes(column)) {
                images.push((channel.into(), table.require(&[name.as_str()])?));
            }
        }
        if images.is_empty() {
            images.push((IMAGE.into(), table.require(&[IMAGE])?));
        }
        let masks =
            (0..header.len()).filter(|&own| MASK.contains(&&*header[own]) && has_volumes(own));
        let mask = match masks.collect::<Vec<_>>()[..] {
            [] => table.require(&MASK)?,
            [mask] => mask,
            [first, second, ..] => bail!(
                "line {line}: both {:?} and {:?} hold masks; rename the one that is not to be learnt",
                header[first],
                header[second]
            ),
        };
        let subject = table.find(&SUBJECT)?;
        // Taking each case for a person of its own would let one person's visits leak across folds.
        let others: Vec<_> = (header.iter().enumerate())
            .filter(|&(column, name)| !name.is_empty() && !is_known(name) && !has_volumes(column))
            .map(|own| own.1)
            .collect();
        if subject.is_none() && !others.is_empty() {
            table.refuse_slips(&SUBJECT)?;
            bail!(
                "line {line} has no column \"subject\"; give that name to the one of {others:?} that \
                 names the person, or add one"
            );
        }
        Ok(Self { images, mask, subject, id: table.find(&ID)? })
    }

    fn entry(&self, row: &Row, base: &Folder) -> anyhow::Result<Entry> {
        let file = |column| row.get(column)?.map(|path| locate(base, path)).transpose();
        let mut images = Vec::new();
        for (channel, column) in &self.images {
            images.extend(file(*column)?.map(|file| (channel.clone(), file)));
        }
        ensure!(!images.is_empty(), "it names no image");
        Ok(Entry { images, mask: file(self.mask)? })
    }
}

impl Entry {
    fn files(&self) -> impl Iterator<Item = &str> {
        self.images.iter().map(|own| &own.1).chain(&self.mask).map(String::as_str)
    }
}

/// The scheme and bucket of a URL, or nothing for a path; and the rest.
fn origin_and_path(address: &str) -> (&str, &str) {
    let bucket = address.find("://").map_or(0, |scheme| scheme + "://".len());
    address.split_at(address[bucket..].find('/').map_or(address.len(), |slash| bucket + slash))
}

/// The full address, without `.` and `..`, of a path in a list that lies in `base`.
fn locate(base: &Folder, path: &str) -> anyhow::Result<String> {
    ensure!(is_volume(path), "{path:?} is not a .nii, .nii.gz or .hdr file");
    let path = header_name(path).unwrap_or(path.into()).replace('\\', "/");
    let full =
        if path.starts_with('/') || path.contains("://") { path } else { base.address(&path) };
    let ((origin, path), mut parts) = (origin_and_path(&full), Vec::new());
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    Ok(format!("{origin}/{}", parts.join("/")))
}

/// The deepest folder that holds all of these, with a `/` at its end.
fn common_folder<'a>(mut files: impl Iterator<Item = &'a str>) -> anyhow::Result<Option<&'a str>> {
    let Some(first) = files.next() else { return Ok(None) };
    let above = |path: &'a str| &path[..=path.rfind('/').expect("an address has a folder")];
    let mut folder = above(first);
    for file in files {
        ensure!(
            origin_and_path(file).0 == origin_and_path(first).0,
            "it names both {first} and {file}; its files must be in one bucket, or all on disk"
        );
        while !file.starts_with(folder) {
            folder = above(&folder[..folder.len() - 1]);
        }
    }
    Ok(Some(folder))
}
