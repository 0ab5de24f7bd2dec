//! The service as a lab meets it: real processes, through the binary.

mod access;
mod batch;
mod chaos;
mod credentials;
mod dashboard;
mod elastic;
mod formats;
mod harness;
mod network;
mod replay;
mod studies;
#[path = "../e2e/support.rs"]
#[expect(dead_code, reason = "the other end-to-end tests use the rest")]
mod support;
mod transfers;
