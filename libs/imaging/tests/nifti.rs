//! Reading and writing NIfTI, against hand-made files and nibabel's readings of real ones.

use std::io::Read;
use std::path::PathBuf;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use willis_imaging::{Geometry, Grid, Labels, NiftiError, Runs, Scan};

fn geometry(shape: [usize; 3]) -> Geometry {
    let affine = [[0., -2., 0., 10.], [1.5, 0., 0., -20.], [0., 0., 3., 5.]];
    Geometry::new(Grid::new(shape, affine).unwrap())
}

/// An uncompressed file of two 16-bit voxels.
fn plain_file(voxels: [i16; 2]) -> Vec<u8> {
    let gzipped = geometry([2, 1, 1]).encode(&voxels).unwrap();
    let mut bytes = Vec::new();
    flate2::read::GzDecoder::new(&gzipped[..]).read_to_end(&mut bytes).unwrap();
    bytes
}

fn with_scaling(mut file: Vec<u8>, slope: f32, intercept: f32) -> Vec<f32> {
    file[112..116].copy_from_slice(&slope.to_le_bytes());
    file[116..120].copy_from_slice(&intercept.to_le_bytes());
    Scan::decode(&file).unwrap().frames().next().unwrap().to_vec()
}

#[test]
fn a_mask_of_scaled_integers_keeps_its_lesion() {
    let voxels = with_scaling(plain_file([-32768, 32767]), 1. / 65535., 32768. / 65535.);
    assert_eq!(Labels::from_voxels(&voxels).unwrap().voxels, [0, 1]);
}

#[test]
fn a_zero_or_undefined_slope_means_no_scaling() {
    for slope in [0.0, f32::NAN] {
        assert_eq!(with_scaling(plain_file([3, 4]), slope, 7.0), [3.0, 4.0]);
    }
}

#[test]
fn a_header_that_promises_too_much_is_refused() {
    let with_sides = |side: u16| {
        let mut file = plain_file([3, 4]);
        file[42..48].copy_from_slice(&side.to_le_bytes().repeat(3));
        Scan::decode(&file).unwrap_err()
    };
    let error = with_sides(1000);
    assert!(matches!(error, NiftiError::Truncated { expected: 2_000_000_000, found: 4 }));
    assert!(matches!(with_sides(30_000), NiftiError::TooLarge(_)));
}

#[test]
fn a_wrong_gzip_checksum_is_noticed() {
    let mut file = geometry([2, 1, 1]).encode(&[1u8, 2]).unwrap();
    let checksum = file.len() - 8;
    file[checksum] ^= 1;
    assert!(matches!(Scan::decode(&file), Err(NiftiError::Damaged(_))));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn what_is_written_reads_back(shape in prop::array::uniform3(1usize..6)) {
        let written = geometry(shape);
        let voxels: Vec<f32> = (0..written.grid().voxel_count()).map(|i| i as f32 - 2.5).collect();
        let scan = Scan::decode(&written.encode(&voxels).unwrap()).unwrap();
        prop_assert_eq!(scan.grid(), written.grid());
        prop_assert_eq!(scan.frames().collect::<Vec<_>>(), [&voxels]);
    }

    #[test]
    fn stretches_are_the_voxels_in_short(
        stretches in prop::collection::vec((prop::sample::select(vec![0i16, 1, 256, 257]), 1usize..200), 1..12),
    ) {
        let voxels: Vec<_> = stretches.iter().flat_map(|&(value, length)| vec![value; length]).collect();
        let runs = Runs::decode(&geometry([voxels.len(), 1, 1]).encode(&voxels).unwrap()).unwrap();
        let expected = voxels.chunk_by(|a, b| a == b).map(|run| (f32::from(run[0]), run.len() as u32));
        prop_assert!(runs.values.into_iter().zip(runs.lengths).eq(expected));
    }

    #[test]
    fn a_damaged_header_is_refused_or_reads_whole(
        damage in prop::collection::vec((prop_oneof![40usize..124, 252usize..348], any::<u8>()), 1..4),
    ) {
        let mut file = plain_file([3, 4]);
        damage.into_iter().for_each(|(place, byte)| file[place] = byte);
        if let Ok(scan) = Scan::decode(&file) {
            prop_assert!(scan.frames().len() >= 1);
        }
    }
}

#[test]
#[ignore = "needs WILLIS_SHARED"]
fn format_samples_read_as_in_nibabel() {
    let folder = PathBuf::from(std::env::var("WILLIS_SHARED").unwrap()).join("data/nifti-format");
    let expected: serde_json::Value =
        serde_json::from_slice(&std::fs::read(folder.join("expected.json")).unwrap()).unwrap();
    let mut read = 0;
    for (name, expected) in expected["files"].as_object().unwrap() {
        let outcome = Scan::decode(&std::fs::read(folder.join(name)).unwrap());
        let real_numbers = ["int", "uint", "float"]
            .iter()
            .any(|kind| expected["dtype"].as_str().unwrap().starts_with(kind));
        if expected["format"] != "Nifti1Image" || !real_numbers || name.contains(".hdr") {
            assert!(outcome.is_err(), "{name}");
            continue;
        }
        let scan = outcome.unwrap_or_else(|error| panic!("{name}: {error}"));
        let Runs { values, lengths, .. } =
            Runs::decode(&std::fs::read(folder.join(name)).unwrap()).unwrap();
        let spread = values
            .iter()
            .zip(lengths)
            .flat_map(|(value, length)| vec![value.to_bits(); length as usize]);
        assert!(spread.eq(scan.frames().flatten().map(|value| value.to_bits())), "{name}");
        let weighted: f64 = (scan.frames().flatten().enumerate())
            .filter(|(_, value)| value.is_finite())
            .map(|(i, &value)| f64::from(value) * (i % 251 + 1) as f64)
            .sum();
        let sum = expected["index_weighted_sum"].as_f64().unwrap();
        assert!((weighted - sum).abs() <= 1e-6 * sum.abs(), "{name}: {weighted} is not {sum}");
        if expected["affine_from"] != "fallback" {
            for (i, value) in scan.grid().affine().as_flattened().iter().enumerate() {
                let entry = expected["affine"][i / 4][i % 4].as_f64().unwrap();
                assert!((value - entry).abs() < 1e-4, "{name}: {value} is not {entry}");
            }
        }
        read += 1;
    }
    assert!(read >= 20, "only {read} files were compared");
}
