//! Names the build by its source, so that machines which compile the same code agree on the name.

use std::path::Path;

const SOURCES: [&str; 6] = ["Cargo.lock", "cli", "coordinator", "libs", "proto", "worker"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut hasher = blake3::Hasher::new();
    for source in SOURCES {
        let entries = walkdir::WalkDir::new(source).sort_by_file_name().into_iter();
        for entry in entries.filter_entry(|entry| entry.file_name() != "tests") {
            let path = entry?.into_path();
            if is_source(&path) {
                println!("cargo::rerun-if-changed={}", path.display());
                hasher.update(&std::fs::read(path)?);
            }
        }
    }
    let (version, digest) = (std::env::var("CARGO_PKG_VERSION")?, hasher.finalize().to_hex());
    println!("cargo::rustc-env=WILLIS_BUILD={version}+{}", &digest[..8]);
    Ok(())
}

fn is_source(path: &Path) -> bool {
    let is_hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    !is_hidden
        && path
            .extension()
            .is_some_and(|own| ["lock", "proto", "rs"].iter().any(|known| own == *known))
}
