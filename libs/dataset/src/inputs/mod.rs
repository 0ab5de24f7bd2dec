//! Finding the scans to predict among files, folders and buckets, and pairing their channels.

mod names;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use willis_imaging::nifti_stem;
use willis_store::{Folder, folder_and_name};

pub(crate) use self::names::is_mask_word;
use self::names::{CaseKey, Content};
use crate::layout::split_number;
use crate::volume_file::header_name;
use crate::{Frames, Problem, Problems, is_hidden};

/// Marks a folder that `predict` has written to, whose files are masks.
pub const OUTPUT_MARK: &str = ".willis/model.json";
/// Scans that cannot be read, and so must not be passed over in silence.
const OTHER_FORMATS: [&str; 5] = [".nrrd", ".mha", ".mhd", ".mgz", ".mnc"];
const ADVICE: &str =
    "scans must be .nii or .nii.gz files, or .hdr and .img pairs; convert DICOM with dcm2niix";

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

impl InputFile {
    /// Its path or URL.
    pub fn address(&self) -> String {
        self.folder.address(&self.name)
    }
}

/// The NIfTI files at an address: itself, or all below it.
pub async fn list(address: &str, problems: &mut Problems) -> Vec<InputFile> {
    let mut refuse = |file: &str, message: String| {
        problems.0.push(Problem::new(file, message));
        Vec::new()
    };
    let address = &*header_name(address).unwrap_or(address.into());
    if nifti_stem(address).is_some() {
        return match folder_and_name(address) {
            Ok((folder, name)) => vec![InputFile { folder, name: name.into(), is_named: true }],
            Err(error) => refuse(address, error.to_string()),
        };
    }
    if std::path::Path::new(address).is_file() {
        return refuse(address, ADVICE.into());
    }
    let listing = async {
        let folder = Folder::open(address)?;
        folder.list("").await.map(|names| (folder, names))
    };
    let (folder, names) = match listing.await {
        Ok(listing) => listing,
        Err(error) => return refuse(address, error.to_string()),
    };
    let outputs: Vec<_> = names.iter().filter_map(|name| name.strip_suffix(OUTPUT_MARK)).collect();
    let mut files = Vec::new();
    for name in names
        .iter()
        .filter(|name| !is_hidden(name) && !outputs.iter().any(|own| name.starts_with(own)))
    {
        if nifti_stem(name).is_some() {
            files.push(InputFile { folder: folder.clone(), name: name.clone(), is_named: false });
        } else if OTHER_FORMATS.iter().any(|ending| name.to_lowercase().ends_with(ending)) {
            refuse(&folder.address(name), ADVICE.into());
        }
    }
    if files.is_empty() {
        refuse(address, format!("it does not exist or holds no scans; {ADVICE}"))
    } else {
        files
    }
}

/// The folder and the name without its ending.
pub(crate) fn folder_and_stem(address: &str) -> (&str, &str) {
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
        let (mut inputs, mut others) = (Inputs::default(), Vec::new());
        let mut groups: BTreeMap<CaseKey, Vec<_>> = BTreeMap::new();
        for (address, file) in &files {
            let (folder, stem) = folder_and_stem(address);
            // Cases may be numbered too, but then the numbers are not those of the channels.
            let numbered = split_number(stem).filter(|(id, _)| {
                let all = &numbers[&(folder, *id)];
                all.last() < Some(&self.numbered) && (all.contains(&0) || self.channels.len() > 1)
            });
            let (key, content) = match (names::read(self.channels, folder, stem), numbered) {
                (mask @ (_, Content::Mask), _) => mask,
                (_, Some((id, number))) => {
                    let channel = self.numbers.iter().position(|&own| own == number);
                    ((folder, id.into()), channel.map_or(Content::OtherContrast, Content::Channel))
                }
                (named, None) => named,
            };
            match content {
                Content::Channel(index) => groups.entry(key).or_default().push((file, Some(index))),
                Content::AllChannels => groups.entry(key).or_default().push((file, None)),
                Content::Mask if !file.is_named => inputs.passed_over += 1,
                Content::Mask | Content::OtherContrast => others.push((key, address)),
            }
        }
        for (key, address) in others {
            // Its case gets a mask or a problem anyway.
            if groups.contains_key(&key) {
                inputs.passed_over += 1;
            } else {
                let message = format!(
                    "by its name it is none of the model's channels, {:?}, and its case has no other file; rename it, or see --channels",
                    self.channels
                );
                inputs.problems.0.push(Problem::new(address, message));
            }
        }
        for (id, members) in unique_names(groups.keys().collect()).into_iter().zip(groups.values())
        {
            let files = inputs.problems.check(self.assemble(&id, members));
            inputs.cases.extend(files.map(|files| InputCase { id, files }));
        }
        inputs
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
pub(crate) fn unique_names(cases: Vec<&CaseKey>) -> Vec<String> {
    let mut folders: Vec<_> =
        cases.iter().map(|(folder, _)| folder.rsplit('/').filter(|own| !own.is_empty())).collect();
    let mut names: Vec<_> = cases.iter().map(|(_, name)| name.clone()).collect();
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
    fn a_contrast_counts_wherever_a_name_or_folder_states_it() {
        let names = [
            "a_dwi_brain",
            "a_adc_brain",
            "adc_b",
            "DWI b",
            "ADC/c",
            "DWI/c",
            "masks/c",
            "c_lesion",
        ];
        assert_eq!(pair(&["dwi"], &names), ["a_brain=a_dwi_brain", "b=DWI b", "c=c"]);
        assert_eq!(pair(&["T1", "T2"], &["T2/p", "T1/p"]), ["p=p+p"]);
        assert!(pair(&["dwi"], &["sub02_PD"])[0].contains("none of the model's channels"));
        assert_eq!(
            pair(&["T1", "T2"], &["sub-1_space-A_desc-pre_T1w", "sub-1_space-A_desc-post_T2w"])
                .len(),
            2
        );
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
