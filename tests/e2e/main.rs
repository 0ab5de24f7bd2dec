//! Willis as its users meet it: through the binary.

mod data;
mod examples;
mod forms;
mod networks;
mod nnunet;
mod plan;
mod predict;
mod pretrained;
mod real;
mod recovery;
mod report;
mod score;
mod study;
mod support;
mod training;
