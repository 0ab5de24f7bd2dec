//! Generates the gRPC code. `protox` parses the definitions, so no `protoc` is needed.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=willis");
    let descriptors = protox::compile(["willis/v1/workers.proto"], ["."])?;
    Ok(tonic_prost_build::compile_fds(descriptors)?)
}
