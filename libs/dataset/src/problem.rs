//! What is wrong with a file.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A remark about one file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Problem {
    /// Its full path or URL.
    pub file: String,
    /// What was found.
    pub message: String,
}

impl Problem {
    /// A remark about the file at this address.
    pub fn new(file: impl Into<String>, message: impl ToString) -> Self {
        Self { file: file.into(), message: message.to_string() }
    }

    /// The note for a mask of 0 and one other value.
    pub fn read_as_one(file: &str, value: f32) -> Self {
        Self::new(file, format!("it holds only 0 and {value}, which is read as the one label"))
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", self.file, self.message)
    }
}

impl std::error::Error for Problem {}

/// All the problems of one pass, so that they can be fixed in one go.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Problems(pub Vec<Problem>);

impl Problems {
    /// The value, or `None` after recording the problem.
    pub fn check<T>(&mut self, outcome: Result<T, impl Into<Self>>) -> Option<T> {
        outcome.map_err(|problems| self.0.extend(problems.into().0)).ok()
    }

    /// An error if there is any problem; each is listed once, in the order of their files.
    pub fn into_result(mut self) -> Result<(), Self> {
        self.0.sort();
        self.0.dedup();
        if self.0.is_empty() { Ok(()) } else { Err(self) }
    }
}

impl From<Problem> for Problems {
    fn from(problem: Problem) -> Self {
        Self(vec![problem])
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|problem| write!(formatter, "\n  {problem}"))
    }
}

impl std::error::Error for Problems {}
