//! What a name like `sub-01_ses-1_run-2_T1w.nii.gz` says: entities, which are pairs of a key and a
//! value, and last a suffix.

use willis_imaging::nifti_stem;

use crate::inputs::is_mask_word;

/// The entities that make another contrast of the same suffix, in the order of BIDS.
const CONTRAST_KEYS: [&str; 7] = ["ce", "rec", "echo", "flip", "inv", "mt", "part"];
/// The entities that tell a session's scans of one contrast apart.
const SCAN_KEYS: [&str; 2] = ["acq", "run"];
/// A mask is never that of an image with another value for one of these.
const BINDING_KEYS: [&str; 2] = ["run", "space"];

/// What a mask marks, by its name. A dataset's cases are those of the highest kind that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Marks {
    /// Preprocessing leaves these beside the masks that are meant.
    Brain,
    Other,
    Lesion,
}

pub(super) struct NamedFile<'a> {
    pub name: &'a str,
    pub subject: &'a str,
    /// The subject, and its session if it has one.
    pub visit: String,
    /// In lower case.
    pub suffix: String,
    pub is_mask: bool,
    /// Those after the subject, entities or not.
    words: Vec<&'a str>,
}

impl<'a> NamedFile<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let stem = nifti_stem(name.rsplit('/').next()?)?;
        let (subject, rest) = match stem {
            _ if stem.starts_with("sub-") => stem.split_once('_')?,
            _ if stem.starts_with("crossmoda") => stem.rsplit_once('_')?,
            _ => return None,
        };
        let words: Vec<_> = rest.split('_').collect();
        let visit = match words.iter().find(|word| word.starts_with("ses-")) {
            Some(session) => format!("{subject}_{session}"),
            None => subject.into(),
        };
        // Labs also write `_lesion-manual`, and `_dseg_desc-rater1`.
        let is_mask = |word: &str| is_mask_word(word) || word.eq_ignore_ascii_case("roi");
        let last = words.last()?.split('-').next().filter(|word| is_mask(word));
        let suffix = last.or(words.iter().copied().rfind(|word| !word.contains('-')))?;
        let (suffix, is_mask) = (suffix.to_ascii_lowercase(), is_mask(suffix));
        Some(Self { name, subject, visit, suffix, is_mask, words })
    }

    fn entities(&self) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.words.iter().filter_map(|word| word.split_once('-'))
    }

    pub fn value(&self, key: &str) -> Option<&'a str> {
        self.entities().find(|own| own.0 == key).map(|own| own.1)
    }

    /// Each of these entities that it has, as written.
    fn some_entities(&self, keys: &[&str]) -> Vec<String> {
        keys.iter().filter_map(|key| Some(format!("{key}-{}", self.value(key)?))).collect()
    }

    /// An image's suffix after what else makes its contrast, as in `ce-gad_t1w`.
    pub fn contrast(&self) -> String {
        [self.some_entities(&CONTRAST_KEYS), vec![self.suffix.clone()]]
            .concat()
            .join("_")
            .to_lowercase()
    }

    /// Its visit, with what tells it from other scans of that visit.
    pub fn scan(&self) -> String {
        [vec![self.visit.clone()], self.some_entities(&SCAN_KEYS)].concat().join("_")
    }

    pub fn marks(&self) -> Marks {
        let (label, description) = (self.value("label"), self.value("desc"));
        if label == Some("L") || self.words.iter().any(|own| own.to_lowercase().contains("lesion"))
        {
            Marks::Lesion
        } else if label.or(description).is_some_and(|own| own.eq_ignore_ascii_case("brain"))
            || self.words.contains(&"brain")
        {
            Marks::Brain
        } else {
            Marks::Other
        }
    }

    /// Whether this mask's name says that it was drawn on such an image, as `_T2w_seg` and
    /// `_space-TRACE_mask` do.
    pub fn mentions(&self, image: &Self) -> bool {
        let contrast = image.contrast();
        (self.words.iter().copied().chain(self.value("space")))
            .any(|word| contrast.split(['_', '-']).any(|own| own.eq_ignore_ascii_case(word)))
    }

    /// How well an image of its visit goes with this mask: the more entities they share and the
    /// fewer others the image has, the better. `None` if it is of another scan.
    pub fn fit(&self, image: &Self) -> Option<(usize, std::cmp::Reverse<usize>)> {
        let differs = |key| self.value(key).zip(image.value(key)).is_some_and(|(a, b)| a != b);
        let shared =
            image.entities().filter(|&(key, value)| self.value(key) == Some(value)).count();
        (!BINDING_KEYS.into_iter().any(differs))
            .then_some((shared, std::cmp::Reverse(image.words.len() - shared)))
    }
}
