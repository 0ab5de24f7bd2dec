//! Volumes from a folder: the format's sample files, and channels on several grids.

use willis_dataset::{Frames, ImageFile, Images, read_volume};
use willis_imaging::{Geometry, Grid, Runs, Scan};
use willis_store::Folder;

/// A cube of this side and spacing whose values rise along the world's first axis.
fn ramp(address: &str, side: usize, step: f64, origin: f64) -> ImageFile {
    let affine = [[step, 0., 0., origin], [0., step.abs(), 0., 0.], [0., 0., step.abs(), 0.]];
    let voxels =
        Vec::from_iter((0..side.pow(3)).map(|i| (origin + step * (i % side) as f64) as f32));
    let bytes =
        Geometry::new(Grid::new([side; 3], affine).unwrap()).encode(&voxels).unwrap().into();
    ImageFile { address: address.into(), bytes, readings: vec![Frames { count: 1, used: vec![0] }] }
}

#[test]
fn later_channels_are_reordered_or_resampled_unless_they_lie_elsewhere() {
    let first = ramp("first", 4, 2.0, 0.0);
    let files = [first.clone(), ramp("mirrored", 4, -2.0, 6.0), ramp("finer", 9, 1.0, -0.5)];
    let images = Images::decode(&files, None).unwrap();
    assert!(
        images.channels.len() == 3 && images.channels.iter().all(|own| *own == images.channels[0])
    );
    assert_eq!(images.resampled, ["finer"]);

    let problems = Images::decode(&[first, ramp("far", 9, 1.0, 200.0)], None).unwrap_err();
    assert_eq!(
        problems.0[0].to_string(),
        "far: it cannot be brought onto the grid of first: they overlap by only 0%"
    );
}

#[tokio::test]
#[ignore = "needs WILLIS_SHARED"]
async fn format_samples_read_as_in_nibabel_or_are_refused_for_a_reason() {
    let folder =
        Folder::open(&(std::env::var("WILLIS_SHARED").unwrap() + "/data/nifti-format")).unwrap();
    let expected: serde_json::Value =
        serde_json::from_slice(&folder.read("expected.json").await.unwrap()).unwrap();
    let (mut read, mut refused) = (0, 0);
    for (name, expected) in expected["files"].as_object().unwrap() {
        let (bytes, kind) = (read_volume(&folder, name).await, expected["dtype"].as_str().unwrap());
        let reason = match kind {
            _ if expected["sum"].is_null() => Some("no image file"),
            "rgb" | "rgba" => Some("colours"),
            _ => kind.starts_with("complex").then_some("complex"),
        };
        if let Some(reason) = reason {
            let problem = bytes.map_or_else(
                |problem| problem,
                |bytes| {
                    let file =
                        ImageFile { address: folder.address(name), bytes, readings: Vec::new() };
                    Images::decode(&[file], None).unwrap_err().0.remove(0)
                },
            );
            assert!(problem.file.ends_with(name) && problem.message.contains(reason), "{problem}");
            refused += 1;
            continue;
        }
        let bytes = bytes.unwrap();
        let scan = Scan::decode(&bytes).unwrap_or_else(|error| panic!("{name}: {error}"));
        let mut shape: Vec<usize> = serde_json::from_value(expected["shape"].clone()).unwrap();
        shape.resize(7, 1);
        assert_eq!(
            (&scan.grid().shape()[..], scan.frames().len()),
            (&shape[..3], shape[3..].iter().product()),
            "{name}"
        );

        let Runs { values, lengths, .. } = Runs::decode(&bytes).unwrap();
        let spread = values
            .iter()
            .zip(lengths)
            .flat_map(|(value, length)| vec![value.to_bits(); length as usize]);
        assert!(spread.eq(scan.frames().flatten().map(|value| value.to_bits())), "{name}");

        let all = scan.frames().flatten().map(|&value| f64::from(value)).enumerate();
        let (finite, others): (Vec<_>, Vec<_>) = all.partition(|own| own.1.is_finite());
        let values = || finite.iter().map(|own| own.1);
        for (key, found) in [
            ("non_finite", others.len() as f64),
            ("min", values().fold(f64::MAX, f64::min)),
            ("max", values().fold(f64::MIN, f64::max)),
            ("sum", values().sum()),
            (
                "index_weighted_sum",
                finite.iter().map(|(i, value)| value * (i % 251 + 1) as f64).sum(),
            ),
        ] {
            let expected = expected[key].as_f64().unwrap();
            assert!(
                (found - expected).abs() <= 1e-6 * expected.abs(),
                "{name}: {key} {found} is not {expected}"
            );
        }
        // Without a transform nibabel has a convention of its own, and only the spacing is the file's.
        assert_eq!(scan.geometry().has_transform(), expected["affine_from"] != "fallback");
        if scan.geometry().has_transform() {
            for (i, value) in scan.grid().affine().as_flattened().iter().enumerate() {
                let entry = expected["affine"][i / 4][i % 4].as_f64().unwrap();
                assert!((value - entry).abs() < 1e-4, "{name}: {value} is not {entry}");
            }
        } else {
            assert!(
                scan.grid()
                    .spacing()
                    .iter()
                    .zip(expected["zooms"].as_array().unwrap())
                    .all(|(a, b)| b == a)
            );
        }
        read += 1;
    }
    assert_eq!((read, refused), (33, 9));
}
