//! Text and JSON as editors save them and people type them.

use std::borrow::Cow;

use anyhow::bail;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// One slip in a key of four letters leaves this much of it.
const LEAST_LIKENESS: f64 = 0.75;

/// UTF-8, or what a byte order mark says. Other bytes become U+FFFD, so that they do no harm in
/// the parts of a file that nothing reads.
pub fn decode_text(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// Refuses a part of [`decode_text`]'s result that has lost letters.
pub fn check_legible(text: &str) -> anyhow::Result<&str> {
    if text.contains(char::REPLACEMENT_CHARACTER) {
        bail!("{text:?} is not UTF-8 text; save the file as UTF-8");
    }
    Ok(text)
}

/// What two spellings of one name have in common, whatever their letter case and their spaces.
pub(crate) fn folded(name: &str) -> String {
    let words = name.split(|own: char| own.is_whitespace() || own.is_control());
    Vec::from_iter(words.filter(|word| !word.is_empty())).join(" ").to_lowercase()
}

/// The word that is most like this one, and how much so, from 0 to 1.
pub fn nearest<'a>(word: &str, words: impl IntoIterator<Item = &'a str>) -> Option<(&'a str, f64)> {
    let likeness = |own: &str| {
        strsim::normalized_damerau_levenshtein(&word.to_lowercase(), &own.to_lowercase())
    };
    words.into_iter().map(|own| (own, likeness(own))).max_by(|a, b| a.1.total_cmp(&b.1))
}

/// The one of `keys` that this word is likely to be a slip for.
pub(crate) fn meant<'a>(word: &str, keys: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    nearest(word, keys).filter(|own| own.1 >= LEAST_LIKENESS).map(|own| own.0)
}

/// Parses a user's JSON.
pub fn parse_json<T: DeserializeOwned>(json: &[u8]) -> serde_json::Result<T> {
    serde_json::from_str(&decode_text(json))
}

/// The keys of a JSON file that is typed by hand, and may have others of its own.
pub(crate) struct Keys {
    /// Of the object that is the whole file.
    pub top: &'static [&'static str],
    /// Of the objects in a list that is the whole file, or one of its values.
    pub entries: &'static [&'static str],
}

impl Keys {
    /// The file's text with these keys in their proper letter case. One that is misspelt is refused.
    pub fn respell(&self, json: &[u8]) -> anyhow::Result<String> {
        let mut text = decode_text(json).into_owned();
        let file: Value = serde_json::from_str(&text)?;
        let values = file.as_object().into_iter().flat_map(|top| top.values());
        let entries = values.chain([&file]).filter_map(Value::as_array).flatten();
        let objects = entries.map(|entry| (entry, self.entries)).chain([(&file, self.top)]);
        let mut slips = std::collections::BTreeMap::new();
        for (object, keys) in objects.filter_map(|(own, keys)| Some((own.as_object()?, keys))) {
            let absent = || keys.iter().copied().filter(|&key| !object.contains_key(key));
            let unknown = object.keys().filter(|own| !keys.contains(&own.as_str()));
            slips.extend(unknown.filter_map(|own| Some((own, meant(own, absent())?))));
        }
        // The text itself is changed, so that the parser's errors keep their lines.
        for (written, key) in slips {
            let quoted = format!("\"{written}\"");
            let ends = text.match_indices(&quoted).map(|(start, _)| start + quoted.len());
            let ends: Vec<_> =
                ends.filter(|&end| text[end..].trim_start().starts_with(':')).collect();
            for end in ends {
                if !written.eq_ignore_ascii_case(key) {
                    let line = text[..end].lines().count();
                    bail!("line {line}: unknown key {written:?}; the nearest valid key is {key:?}");
                }
                text.replace_range(end - 1 - key.len()..end - 1, key);
            }
        }
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEYS: Keys = Keys { top: &["labels", "training"], entries: &["label"] };

    #[test]
    fn only_the_keys_change_their_case() {
        let typed = r#"{"LABELS" : {"1": "Label"}, "relase": 1, "Training": [{"Label": "A"}]}"#;
        let utf16: Vec<_> =
            format!("\u{feff}{typed}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(
            KEYS.respell(&utf16).unwrap(),
            r#"{"labels" : {"1": "Label"}, "relase": 1, "training": [{"label": "A"}]}"#
        );
    }

    #[test]
    fn a_misspelt_key_gets_its_line_and_the_nearest_valid_one() {
        let error = KEYS.respell(b"{\r\n\"training\": [],\r\n\"lables\": {}}").unwrap_err();
        assert_eq!(
            error.to_string(),
            "line 3: unknown key \"lables\"; the nearest valid key is \"labels\""
        );
    }
}
