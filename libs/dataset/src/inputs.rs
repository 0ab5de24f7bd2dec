//! Finding the scans to predict among files, folders and buckets, and pairing their channels.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use willis_imaging::nifti_stem;
use willis_store::{Folder, folder_and_name};

use crate::layout::split_number;
use crate::{Frames, Problem, Problems, is_hidden};

/// The ends of the names of files that are not scans.
const MASK_SUFFIXES: [&str; 7] = ["msk", "mask", "label", "labels", "seg", "dseg", "segmentation"];
const MASK_FOLDERS: [&str; 2] = ["labelsTr", "labelsTs"];
/// The ends of names that state a contrast. Each group means one.
const CONTRASTS: [&[&str]; 11] = [
    &["dwi", "trace"],
    &["adc"],
    &["flair"],
    &["t1", "t1w"],
    &["t2", "t2w", "hrt2"],
    &["cet1", "t1ce", "t1c", "t1gd"],
    &["t2star", "t2starw"],
    &["swi"],
    &["pd", "pdw"],
    &["ct", "ncct"],
    &["cta"],
];

/// A model's inputs.
#[derive(Clone, Copy, Debug)]
pub struct Wanted<'a> {
    /// In order.
    pub channels: &'a [String],
    /// For each, its number in names like `CASE_0000`, and along a file's fourth axis.
    pub numbers: &'a [usize],
    /// How many numbers there are. The model may not use all.
    pub numbered: usize,
}

/// A NIfTI file.
#[derive(Clone)]
pub struct InputFile {
    /// The folder that it was given with.
    pub folder: Folder,
    /// Its name there.
    pub name: String,
    /// Whether the user named the file itself, so that it is never passed over.
    pub is_named: bool,
}

/// One scan to predict.
#[derive(Clone)]
pub struct InputCase {
    /// Unique among the inputs, and usable as a file name.
    pub id: String,
    /// In the order of the channels, each with the ways to read it.
    pub files: Vec<(InputFile, Vec<Frames>)>,
}

/// What the inputs came to.
#[derive(Default)]
pub struct Inputs {
    /// Those that have all channels.
    pub cases: Vec<InputCase>,
    /// Inputs and cases that cannot be used.
    pub problems: Problems,
    /// Masks and other contrasts that were found in folders.
    pub passed_over: usize,
}

enum Role {
    Channel(usize),
    AllChannels,
    Other,
}

impl InputFile {
    /// Its path or URL.
    pub fn address(&self) -> String {
        self.folder.address(&self.name)
    }
}

/// The NIfTI files at an address: itself, or all below it.
pub async fn list(address: &str) -> Result<Vec<InputFile>, Problem> {
    let problem = |error| Problem::new(address, error);
    if nifti_stem(address).is_some() {
        let (folder, name) = folder_and_name(address).map_err(problem)?;
        return Ok(vec![InputFile { folder, name: name.into(), is_named: true }]);
    }
    let advice = "scans must be .nii or .nii.gz files; convert DICOM with dcm2niix";
    if std::path::Path::new(address).is_file() {
        return Err(Problem::new(address, advice));
    }
    let folder = Folder::open(address).map_err(problem)?;
    let names = folder.list("").await.map_err(problem)?;
    let scans = names.into_iter().filter(|name| !is_hidden(name) && nifti_stem(name).is_some());
    let files: Vec<_> =
        scans.map(|name| InputFile { folder: folder.clone(), name, is_named: false }).collect();
    if files.is_empty() {
        return Err(Problem::new(
            address,
            format!("it does not exist or holds no scans; {advice}"),
        ));
    }
    Ok(files)
}

fn contrast(name: &str) -> Option<usize> {
    CONTRASTS.iter().position(|names| names.iter().any(|known| known.eq_ignore_ascii_case(name)))
}

/// The folder and the name without its ending.
fn folder_and_stem(address: &str) -> (&str, &str) {
    let (folder, name) = address.rsplit_once('/').unwrap_or(("", address));
    (folder, nifti_stem(name).unwrap_or(name))
}

impl Wanted<'_> {
    /// Groups files into cases.
    pub fn pair(&self, files: Vec<InputFile>) -> Inputs {
        let files: BTreeMap<_, _> = files.into_iter().map(|file| (file.address(), file)).collect();
        let mut numbers: HashMap<_, BTreeSet<_>> = HashMap::new();
        for (folder, stem) in files.keys().map(|address| folder_and_stem(address)) {
            if let Some((id, number)) = split_number(stem) {
                numbers.entry((folder, id)).or_default().insert(number);
            }
        }
        let mut inputs = Inputs::default();
        // By folder and name. BIDS keeps a session's contrasts in folders of their own.
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (address, file) in &files {
            let (folder, stem) = folder_and_stem(address);
            // Cases may be numbered too, but then the numbers are not those of the channels.
            let numbered = split_number(stem).filter(|(id, _)| {
                let all = &numbers[&(folder, *id)];
                all.last() < Some(&self.numbered) && (all.contains(&0) || self.channels.len() > 1)
            });
            let (name, channel) = match self.role(stem, numbered) {
                _ if !file.is_named && MASK_FOLDERS.iter().any(|name| folder.ends_with(name)) => {
                    ("", Role::Other)
                }
                role => role,
            };
            let name = name.split("_space-").next().unwrap_or(name);
            let session = ["/anat", "/dwi"].iter().find_map(|kind| folder.strip_suffix(kind));
            let key = (session.filter(|_| name.starts_with("sub-")).unwrap_or(folder), name);
            match channel {
                Role::Channel(index) => groups.entry(key).or_default().push((file, Some(index))),
                Role::AllChannels => groups.entry((folder, stem)).or_default().push((file, None)),
                Role::Other if file.is_named => inputs.problems.0.push(Problem::new(
                    address,
                    format!(
                        "by its name it is none of the model's channels, {:?}; see --channels",
                        self.channels
                    ),
                )),
                Role::Other => inputs.passed_over += 1,
            }
        }
        for (id, members) in
            unique_names(groups.keys().copied().collect()).into_iter().zip(groups.values())
        {
            let files = inputs.problems.check(self.assemble(&id, members));
            inputs.cases.extend(files.map(|files| InputCase { id, files }));
        }
        inputs
    }

    /// A file's case and what it holds, by its name.
    fn role<'s>(&self, stem: &'s str, numbered: Option<(&'s str, usize)>) -> (&'s str, Role) {
        if let Some((id, number)) = numbered {
            return (
                id,
                self.numbers
                    .iter()
                    .position(|&own| own == number)
                    .map_or(Role::Other, Role::Channel),
            );
        }
        let (id, suffix) = stem.rsplit_once(['_', '-']).unwrap_or(("", stem));
        let before = |channel: &String| {
            let (id, end) = stem.split_at_checked(stem.len().checked_sub(channel.len())?)?;
            id.strip_suffix(['_', '-'])
                .or(id.is_empty().then_some(id))
                .filter(|_| end.eq_ignore_ascii_case(channel))
        };
        let named = self
            .channels
            .iter()
            .enumerate()
            .filter_map(|(index, channel)| Some((before(channel)?, index)));
        let same_contrast =
            |channel: &String| contrast(channel).is_some() && contrast(channel) == contrast(suffix);
        let synonym = || Some((id, self.channels.iter().position(same_contrast)?));
        let states_contrasts = self.channels.iter().all(|channel| contrast(channel).is_some());
        match named.min_by_key(|(id, _)| id.len()).or_else(synonym) {
            Some((id, index)) => (id, Role::Channel(index)),
            None if MASK_SUFFIXES.iter().any(|mask| mask.eq_ignore_ascii_case(suffix)) => {
                (id, Role::Other)
            }
            None if states_contrasts && contrast(suffix).is_some() => (id, Role::Other),
            None => (stem, Role::AllChannels),
        }
    }

    fn assemble(
        &self,
        id: &str,
        members: &[(&InputFile, Option<usize>)],
    ) -> Result<Vec<(InputFile, Vec<Frames>)>, Problem> {
        let problem = |message| Problem::new(members[0].0.address(), message);
        if let [(file, None)] = members {
            let in_order =
                Frames { count: self.channels.len(), used: (0..self.channels.len()).collect() };
            let by_number = Frames { count: self.numbered, used: self.numbers.into() };
            return Ok(vec![((*file).clone(), vec![by_number, in_order])]);
        }
        let file_of = |(index, channel): (usize, &String)| {
            let mut own = members.iter().filter(|member| member.1.is_none_or(|own| own == index));
            match (own.next(), own.next()) {
                (Some((file, _)), None) => {
                    Ok(((*file).clone(), vec![Frames { count: 1, used: vec![0] }]))
                }
                (Some((a, _)), Some((b, _))) => Err(problem(format!(
                    "case {id} has two {channel} images, {} and {}",
                    a.address(),
                    b.address()
                ))),
                (None, _) => Err(problem(format!(
                    "case {id} has no {channel} image, whose name would end in _{channel} or _{:04}",
                    self.numbers[index]
                ))),
            }
        };
        self.channels.iter().enumerate().map(file_of).collect()
    }
}

/// Each case's name, after as many of its folders as it takes to tell it from the others.
fn unique_names(cases: Vec<(&str, &str)>) -> Vec<String> {
    let mut folders: Vec<_> = cases.iter().map(|(folder, _)| folder.rsplit('/')).collect();
    let mut names: Vec<_> = cases.iter().map(|(_, name)| name.to_string()).collect();
    loop {
        let mut counts: HashMap<_, usize> = HashMap::new();
        // Some file systems ignore case.
        names.iter().for_each(|name| *counts.entry(name.to_lowercase()).or_default() += 1);
        let mut is_settled = true;
        for (index, (name, folders)) in names.iter_mut().zip(&mut folders).enumerate() {
            if name.is_empty() || counts[&name.to_lowercase()] > 1 {
                let before =
                    folders.next().map_or(index.to_string(), |folder| folder.replace(':', ""));
                *name = if name.is_empty() { before } else { format!("{before}_{name}") };
                is_settled = false;
            }
        }
        if is_settled {
            return names;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each case as `ID=FILE+FILE`, then each problem's message.
    fn pair(channels: &[&str], names: &[&str]) -> Vec<String> {
        let (channels, folder): (Vec<_>, _) =
            (channels.iter().map(|&name| name.into()).collect(), Folder::open("/in").unwrap());
        let file = |name: &&str| InputFile {
            folder: folder.clone(),
            name: format!("{name}.nii.gz"),
            is_named: false,
        };
        let numbers: Vec<_> = (0..channels.len()).collect();
        let inputs = Wanted { channels: &channels, numbers: &numbers, numbered: numbers.len() }
            .pair(names.iter().map(file).collect());
        let describe = |case: &InputCase| {
            let stems: Vec<_> =
                case.files.iter().map(|(file, _)| folder_and_stem(&file.name).1).collect();
            format!("{}={}", case.id, stems.join("+"))
        };
        inputs
            .cases
            .iter()
            .map(describe)
            .chain(inputs.problems.0.into_iter().map(|problem| problem.message))
            .collect()
    }

    #[test]
    fn channels_are_paired_by_name_and_never_by_order() {
        let isles =
            ["s/dwi/sub-1_adc", "s/dwi/sub-1_dwi", "s/anat/sub-1_FLAIR", "derivatives/sub-1_msk"];
        assert_eq!(pair(&["flair", "dwi"], &isles), ["sub-1=sub-1_FLAIR+sub-1_dwi"]);
        assert_eq!(
            pair(&["T1"], &["sub-2_space-MNI_T1w", "sub-2_space-MNI_label-L_mask"]),
            ["sub-2=sub-2_space-MNI_T1w"]
        );
        assert_eq!(
            pair(&["T2", "ADC"], &["p_7_0001", "p_7_0000", "labelsTr/p_7"]),
            ["p_7=p_7_0000+p_7_0001"]
        );
        assert_eq!(pair(&["t1", "post_t1"], &["a_post_t1", "a_t1"]), ["a=a_t1+a_post_t1"]);
    }

    #[test]
    fn numbered_cases_are_not_taken_for_channels() {
        assert_eq!(
            pair(&["MRI"], &["a_0000", "a_0001", "b_0000"]),
            ["a_0000=a_0000", "a_0001=a_0001", "b=b_0000"]
        );
    }

    #[test]
    fn folders_tell_equal_names_apart() {
        assert_eq!(pair(&["dwi"], &["ann/dwi", "bo/DWI", "bo/adc"]), ["ann=dwi", "bo=DWI"]);
        assert_eq!(
            pair(&["dwi"], &["a/x/scan", "b/x/scan", "other"]),
            ["other=other", "a_x_scan=scan", "b_x_scan=scan"]
        );
    }

    #[test]
    fn a_missing_or_doubled_channel_is_named() {
        assert!(pair(&["dwi", "adc"], &["a_dwi"])[0].contains("no adc image"));
        assert!(pair(&["dwi"], &["a_dwi", "a_trace"])[0].contains("two dwi images"));
    }
}
