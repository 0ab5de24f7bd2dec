//! Resampling against nnunetv2 2.8.1's own results on random volumes.

use safetensors::SafeTensors;
use willis_imaging::resample::{Order, Resize, extent_at, thick_axis};

#[test]
fn images_and_labels_match_nnunet() {
    let file = SafeTensors::deserialize(include_bytes!("oracles/resampling.safetensors")).unwrap();
    for case in ["isotropic", "halved", "thick_axis0", "thick_target_axis2", "two_thick_axes"] {
        let tensor = |name: &str| file.tensor(&format!("{case}.{name}")).unwrap();
        let floats = |name: &str| bytemuck::pod_collect_to_vec::<_, f32>(tensor(name).data());
        let extent = |name| *tensor(name).shape().last_chunk().unwrap();
        let spacings =
            ["spacing", "target_spacing"].map(|name| [0, 1, 2].map(|i| floats(name)[i].into()));
        let (from, to) = (extent("image"), extent("image_order3"));
        assert_eq!(extent_at(from, spacings), to, "{case}");
        let resize = |order| Resize { from, to, order, separate: thick_axis(spacings) };

        for (order, name) in [(Order::Cubic, "image_order3"), (Order::Linear, "image_order1")] {
            let errors = resize(order).image(floats("image")).into_iter().zip(floats(name));
            let error = errors.map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
            assert!(error < 1e-6, "{case} {name}: {error}");
        }
        let classes = |name| floats(name).into_iter().map(|v| v as i8 as u8).collect::<Vec<_>>();
        assert_eq!(
            resize(Order::Linear).classes(&classes("labels")),
            classes("labels_resampled"),
            "{case}"
        );
    }
}
