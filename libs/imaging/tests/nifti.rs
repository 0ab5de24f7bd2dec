//! Reading and writing NIfTI, against hand-made files and those of `benches/references/nifti_files.py`.

use std::io::Read;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use willis_imaging::{Geometry, Grid, Labels, NiftiError, Runs, Scan, join_pair};

const ORACLES: &str = "tests/oracles/nifti";

fn oracle(name: &str) -> Vec<u8> {
    std::fs::read(format!("{ORACLES}/{name}")).unwrap()
}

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
fn every_version_byte_order_packing_unit_and_transform_gives_the_same_volume() {
    let affine = [
        [-1.40444, -0.57926, -0.59601, 10.],
        [-0.41264, 1.91285, -0.29353, -20.],
        [-0.32753, 0.07391, 2.92551, 5.],
    ];
    let names = std::fs::read_dir(ORACLES).unwrap().map(|own| own.unwrap().file_name());
    let names = names.map(|name| name.into_string().unwrap());
    let names =
        Vec::from_iter(names.filter(|own| own.starts_with("form") && !own.contains(".img")));
    assert_eq!(names.len(), 8);
    for name in names {
        let mut file = oracle(&name);
        if name.contains(".hdr") {
            assert!(matches!(Scan::decode(&file), Err(NiftiError::NoImage)));
            let image = oracle(&name.replace(".hdr", ".img"));
            file = join_pair(&file, &image, name.ends_with(".gz")).unwrap();
        }
        let scan = Scan::decode(&file).unwrap();
        let expected = Vec::from_iter((0..24).map(|i| i as f32 * 0.5 - 3.0));
        assert_eq!(
            (scan.grid().shape(), Vec::from_iter(scan.frames())),
            ([2, 3, 4], vec![&expected[..]]),
            "{name}"
        );
        let mut entries = scan.grid().affine().as_flattened().iter().zip(affine.as_flattened());
        assert!(entries.all(|(found, expected)| (found - expected).abs() < 1e-5), "{name}");
        // A mask that is written for it lies where it does.
        let mask = Scan::decode(&scan.geometry().encode_labels(&[1; 24]).unwrap()).unwrap();
        assert_eq!(mask.grid(), scan.grid(), "{name}");
    }
}

#[test]
fn the_image_of_a_pair_may_start_like_gzip_or_at_an_offset() {
    let mut header = plain_file([0, 0])[..348].to_vec();
    header[345] = b'i';
    for (offset, image) in [(0f32, &[0x1f, 0x8b, 7, 0][..]), (3.0, &[9, 9, 9, 0x1f, 0x8b, 7, 0])] {
        header[108..112].copy_from_slice(&offset.to_le_bytes());
        let scan = Scan::decode(&join_pair(&header, image, false).unwrap()).unwrap();
        assert_eq!(scan.frames().next().unwrap(), [-29921.0, 7.0]);
    }
    header[344..].fill(0);
    assert!(matches!(join_pair(&header, &[0; 4], false), Err(NiftiError::Analyze)));
}

#[test]
fn an_image_is_brought_onto_another_grid_as_in_itk() {
    let [source, expected] =
        ["source.nii", "resampled.nii"].map(|own| Scan::decode(&oracle(own)).unwrap());
    let voxels = source.frames().next().unwrap();
    let found = source.grid().resample(voxels, expected.grid()).unwrap();
    assert_eq!(found.len(), 7 * 6 * 6);
    for (found, expected) in found.iter().zip(expected.frames().flatten()) {
        assert!((found - expected).abs() < 1e-5, "{found} is not {expected}");
    }
    let moved = expected.grid().affine().map(|[x, y, z, origin]| [x, y, z, origin + 6.0]);
    assert!(source.grid().resample(voxels, &Grid::new([7, 6, 6], moved).unwrap()).is_err());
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
    assert!(matches!(with_sides(40_000), NiftiError::Shape(_)));

    let mut wide = oracle("form-2-little-meter-qform.nii");
    wide[24..48].copy_from_slice(&i64::MAX.to_le_bytes().repeat(3));
    assert!(matches!(Scan::decode(&wide), Err(NiftiError::TooLarge(_))));
}

#[test]
fn a_gzipped_file_that_is_cut_short_says_how_much_is_there() {
    let voxels = Vec::from_iter((0..8000).map(|i| (i as f32).sin()));
    let file = geometry([20, 20, 20]).encode(&voxels).unwrap();
    let error = Scan::decode(&file[..file.len() / 2]).unwrap_err();
    assert!(
        matches!(error, NiftiError::Truncated { expected: 32_000, found: 1..20_000 }),
        "{error}"
    );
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
        name in prop::sample::select(&["form-1-little-mm-qform.nii", "form-2-little-meter-qform.nii"][..]),
        damage in prop::collection::vec((prop_oneof![0usize..124, 124usize..540], any::<u8>()), 1..6),
    ) {
        let mut file = oracle(name);
        let length = file.len();
        damage.into_iter().for_each(|(place, byte)| file[place % length] = byte);
        let (scan, runs) = (Scan::decode(&file), Runs::decode(&file));
        prop_assert_eq!(scan.is_ok(), runs.is_ok());
        if let (Ok(scan), Ok(runs)) = (scan, runs) {
            prop_assert!((1..=length).contains(&scan.frames().flatten().count()));
            prop_assert_eq!(scan.frames().len(), runs.frames());
            prop_assert!(scan.grid().spacing().iter().all(|side| side.is_finite() && *side > 0.0));
        }
    }

    #[test]
    fn a_file_that_lacks_its_end_is_refused(
        name in prop::sample::select(&["form-1-little-mm-qform.nii", "form-2-little-meter-qform.nii", "form-2-big-micron-sform.nii.gz"][..]),
        end in any::<prop::sample::Index>(),
    ) {
        let file = oracle(name);
        prop_assert!(Scan::decode(&file[..end.index(file.len())]).is_err());
    }
}
