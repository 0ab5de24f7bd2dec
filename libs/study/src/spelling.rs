//! TOML as people type it: keys in any letter case, and a suggestion for each slip.

use anyhow::anyhow;
use serde::de::DeserializeOwned;
use willis_dataset::nearest;

/// More valid keys than this would bury the suggestion.
const MOST_LISTED: usize = 10;

/// Parses a file whose valid keys are all in lower case.
pub(crate) fn parse<T: DeserializeOwned>(text: &str) -> anyhow::Result<T> {
    let text: String = text.split_inclusive('\n').map(with_lower_key).collect();
    toml::from_str(&text).map_err(|error| suggestion(&text, &error).unwrap_or(error.into()))
}

/// The line, with the key or the table's name that it starts with in lower case.
fn with_lower_key(line: &str) -> String {
    let is_of_key = |own: char| own.is_ascii_alphanumeric() || "_-. \t[]\u{feff}".contains(own);
    let (start, rest) = line.split_at(line.find(|own| !is_of_key(own)).unwrap_or(line.len()));
    if rest.starts_with('=') || start.contains('[') {
        start.to_ascii_lowercase() + rest
    } else {
        line.into()
    }
}

/// Serde gives an unknown word and the valid ones only within its message, each in backticks.
fn suggestion(text: &str, error: &toml::de::Error) -> Option<anyhow::Error> {
    let mut parts = error.message().split('`');
    let kind = match parts.next()? {
        "unknown field " => "key",
        "unknown variant " => "value",
        _ => return None,
    };
    let (written, valid) = (parts.next()?, Vec::from_iter(parts.skip(1).step_by(2)));
    let (meant, _) = nearest(written, valid.iter().copied())?;
    let line = text[..error.span()?.start].matches('\n').count() + 1;
    let all = if valid.len() <= MOST_LISTED { format!(", of {valid:?}") } else { String::new() };
    Some(anyhow!(
        "line {line}: unknown {kind} {written:?}; the nearest valid {kind} is {meant:?}{all}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::StudyFile;

    #[test]
    fn keys_are_read_in_any_case_and_values_keep_theirs() {
        let text =
            "Name = 'A'\r\n[DATA]\r\n Path='X = Y'\r\nexclude = [\n'B=C',\n]\n[[Model]]\n[[model]]";
        let file: StudyFile = parse(text).unwrap();
        assert_eq!((&*file.name, &*file.data.path, file.models.len()), ("A", "X = Y", 2));
        assert_eq!(file.data.exclude, ["B=C"]);
    }

    #[test]
    fn a_slip_gets_its_line_and_the_nearest_valid_word() {
        for (rest, message) in [
            (
                "[train]\nlearning-rate = 1",
                "line 5: unknown key \"learning-rate\"; the nearest valid key is \"learning_rate\"",
            ),
            (
                "exlcude = []",
                "line 4: unknown key \"exlcude\"; the nearest valid key is \"exclude\", of",
            ),
            ("[[models]]", "line 4: unknown key \"models\"; the nearest valid key is \"model\""),
            (
                "[[model]]\narchitecture = 'UNet2D'",
                "line 5: unknown value \"UNet2D\"; the nearest valid value is \"unet-2d\"",
            ),
        ] {
            let error =
                parse::<StudyFile>(&format!("name = 'a'\n[data]\npath = 'b'\n{rest}")).unwrap_err();
            assert!(error.to_string().starts_with(message), "{error}");
        }
    }
}
