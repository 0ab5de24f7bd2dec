//! Willis as its users meet it: through the binary.

mod data;
mod real;
mod recovery;
mod score;
mod study;
mod support;
mod training;
