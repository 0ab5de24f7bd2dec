//! What a file's name says of its case and its contents.

const SEPARATORS: [char; 4] = ['_', '-', '.', ' '];
/// A name that ends in one of these words, or a folder that is one, is of masks.
const MASKS: [&str; 11] = [
    "msk",
    "mask",
    "masks",
    "label",
    "labels",
    "labelsTr",
    "labelsTs",
    "seg",
    "dseg",
    "segmentation",
    "lesion",
];
/// Words that state a contrast. Each group means one.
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

/// What a file holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Content {
    Channel(usize),
    AllChannels,
    OtherContrast,
    Mask,
}

/// The folder and the name that a case's files have in common.
pub(crate) type CaseKey<'a> = (&'a str, String);

fn contrast(word: &str) -> Option<usize> {
    CONTRASTS.iter().position(|names| names.iter().any(|known| known.eq_ignore_ascii_case(word)))
}

/// Whether a file or folder with this word for its kind holds masks.
pub(crate) fn is_mask_word(word: &str) -> bool {
    MASKS.iter().any(|mask| mask.eq_ignore_ascii_case(word))
}

/// Reads the name of a file in a folder, for a model with these channels. The end of the name
/// counts first, then its other words from the last, and then the folder.
pub(super) fn read<'a>(channels: &[String], folder: &'a str, stem: &str) -> (CaseKey<'a>, Content) {
    let stem =
        stem.split('_').filter(|word| !word.starts_with("space-")).collect::<Vec<_>>().join("_");
    let (above, folder_name) = folder.rsplit_once('/').unwrap_or(("", folder));
    // BIDS keeps a session's contrasts in folders of their own.
    let is_bids = stem.starts_with("sub-") && ["anat", "dwi"].contains(&folder_name);
    let key = |name: &str| {
        (if is_bids { above } else { folder }, name.trim_matches(SEPARATORS).to_owned())
    };

    // A channel's name may itself be several words.
    let before = |channel: &String| {
        let (name, end) = stem.split_at_checked(stem.len().checked_sub(channel.len())?)?;
        (end.eq_ignore_ascii_case(channel) && (name.is_empty() || name.ends_with(SEPARATORS)))
            .then_some(name)
    };
    let ending =
        channels.iter().enumerate().filter_map(|(index, channel)| Some((before(channel)?, index)));
    if let Some((name, index)) = ending.min_by_key(|(name, _)| name.len()) {
        return (key(name), Content::Channel(index));
    }
    let words: Vec<_> = stem.split_inclusive(SEPARATORS).collect();
    if is_mask_word(folder_name) || words.last().is_some_and(|word| is_mask_word(word)) {
        return (key(&stem), Content::Mask);
    }
    let states_contrasts = channels.iter().all(|channel| contrast(channel).is_some());
    let meaning = |word: &str| {
        let own = channels
            .iter()
            .position(|channel| contrast(channel).is_some() && contrast(channel) == contrast(word));
        own.map(Content::Channel)
            .or(contrast(word).filter(|_| states_contrasts).map(|_| Content::OtherContrast))
    };
    for (index, word) in words.iter().enumerate().rev() {
        if let Some(content) = meaning(word.trim_end_matches(SEPARATORS)) {
            return (key(&[&words[..index], &words[index + 1..]].concat().concat()), content);
        }
    }
    match meaning(folder_name) {
        Some(content) => ((above, stem), content),
        None => ((folder, stem), Content::AllChannels),
    }
}
