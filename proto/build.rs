//! Generates the gRPC code. `protox` parses the definitions, so no `protoc` is needed.

use std::path::Path;

use protox::prost::Message;

/// These are also printed as JSON, and the first two are stored.
const SERIALISED: [&str; 7] =
    ["StudyStatus", "RunStatus", "WorkerStatus", "Overview", "TokenInfo", "LogLine", "Reclaimed"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=willis");
    let descriptors =
        protox::compile(["willis/v1/coordinator.proto", "willis/v1/workers.proto"], ["."])?;
    let for_reflection = Path::new(&std::env::var("OUT_DIR")?).join("descriptors.bin");
    std::fs::write(for_reflection, descriptors.encode_to_vec())?;
    let derive = "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]";
    let builder = SERIALISED.iter().fold(tonic_prost_build::configure(), |builder, name| {
        builder.message_attribute(format!(".willis.v1.{name}"), derive)
    });
    Ok(builder.compile_fds(descriptors)?)
}
