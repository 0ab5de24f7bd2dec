//! One axial slice of a case, with each model's errors drawn on it.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use maud::{Markup, html};
use serde::{Deserialize, Serialize};
use willis_imaging::{Grid, Orientation, Region, percentile};

/// The style classes of the voxels that are right, false or mislabelled, and missed.
const KINDS: [&str; 3] = ["right", "false", "missed"];

/// A case's first channel and masks, in file order.
pub struct Volume<'a> {
    /// Of all three.
    pub grid: &'a Grid,
    /// The intensities.
    pub image: &'a [f32],
    /// With 0 where it is background or not scored.
    pub truth: &'a [u16],
    /// Likewise, each with its caption.
    pub predictions: &'a [(String, Vec<u16>)],
}

/// The slice, seen from above: the front is at the top, and the patient's left on the left.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Picture {
    /// Which case it is, and why it is shown.
    caption: String,
    /// Columns and rows.
    size: [usize; 2],
    /// In millimetres, likewise.
    spacing: [f64; 2],
    /// In base 64.
    png: String,
    /// The truth and then each model: its caption, and an SVG path for each of [`KINDS`].
    panels: Vec<(String, [String; 3])>,
}

impl Picture {
    /// Of the slice with the most true voxels, or without any the most predicted ones.
    pub fn new(caption: String, volume: &Volume) -> Self {
        let orientation = Orientation::of(volume.grid);
        let [columns, rows, slices] = orientation.canonical_shape();
        let turned = |mask: &[u16]| orientation.to_canonical(mask);
        let mut masks = vec![("truth".to_owned(), turned(volume.truth))];
        masks.extend(
            volume.predictions.iter().map(|(caption, mask)| (caption.clone(), turned(mask))),
        );
        let marked = |mask: &[u16], slice: usize| {
            mask[slice * columns * rows..][..columns * rows].iter().filter(|&&own| own != 0).count()
        };
        let interest = |&slice: &usize| {
            let all: usize = masks.iter().map(|own| marked(&own.1, slice)).sum();
            (marked(&masks[0].1, slice), all, slices - slice.abs_diff(slices / 2))
        };
        let slice = (0..slices).max_by_key(interest).expect("a volume has a slice");
        // Canonical rows run to the front, and a picture's run downwards.
        let voxel =
            |pixel: usize| (slice * rows + rows - 1 - pixel / columns) * columns + pixel % columns;

        let image = orientation.to_canonical(volume.image);
        let values = || (0..columns * rows).map(|pixel| f64::from(image[voxel(pixel)]));
        let [dark, bright] = [0.5, 99.5].map(|percent| percentile(values(), percent));
        let grey: Vec<_> =
            values().map(|value| (255.0 * (value - dark) / (bright - dark)) as u8).collect();
        let panel = |(caption, mask): &(String, Vec<u16>)| {
            let kind = |pixel| match (masks[0].1[voxel(pixel)], mask[voxel(pixel)]) {
                (0, 0) => None,
                (_, 0) => Some(2),
                (truth, predicted) => Some(usize::from(truth != predicted)),
            };
            let path = |own| {
                let region = Region::from_fn([columns, rows, 1], |pixel| kind(pixel) == Some(own));
                region
                    .rows()
                    .map(|(run, row, _)| {
                        format!("M{} {row}h{}v1H{}z", run.start, run.len(), run.start)
                    })
                    .collect()
            };
            (caption.clone(), [0, 1, 2].map(path))
        };
        let [across, along, _] = orientation.per_canonical_axis(volume.grid.spacing());
        Self {
            caption,
            size: [columns, rows],
            spacing: [across, along],
            png: STANDARD.encode(png(&grey, [columns, rows]).expect("the pixels fill the picture")),
            panels: masks.iter().map(panel).collect(),
        }
    }

    /// `id` is unique in the page, so that the panels share one copy of the slice.
    pub(crate) fn draw(&self, id: &str) -> Markup {
        let ([columns, rows], [across, along]) = (self.size, self.spacing);
        let height = 100.0 * (rows as f64 * along) / (columns as f64 * across);
        let scale = format!("scale({} {})", 100.0 / columns as f64, height / rows as f64);
        html! {
            h4 { (self.caption) }
            .panels {
                @for (index, (caption, paths)) in self.panels.iter().enumerate() {
                    figure {
                        svg viewBox={ "0 0 100 " (height) } role="img" aria-label=(caption) {
                            g transform=(scale) {
                                @if index == 0 {
                                    image id=(id) width=(columns) height=(rows) href={ "data:image/png;base64," (self.png) } {}
                                } @else {
                                    use href={ "#" (id) } {}
                                }
                                @for (kind, path) in KINDS.iter().zip(paths) { path class=(kind) d=(path) {} }
                            }
                            text x="2" y=(height / 2.0) { "L" }
                            text x="98" y=(height / 2.0) text-anchor="end" { "R" }
                        }
                        figcaption { (caption) }
                    }
                }
            }
        }
    }
}

fn png(grey: &[u8], [columns, rows]: [usize; 2]) -> Result<Vec<u8>, png::EncodingError> {
    let mut file = Vec::new();
    png::Encoder::new(&mut file, columns as u32, rows as u32)
        .write_header()?
        .write_image_data(grey)?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lesion_at_the_left_front_is_drawn_at_the_top_left_however_it_is_stored() {
        // Axes to the left, up and to the back; and to the right, front and up.
        for (shape, affine, lesion) in [
            ([4, 2, 3], [[-1., 0., 0., 0.], [0., 0., -2., 0.], [0., 5., 0., 0.]], [7, 6]),
            ([4, 3, 2], [[1., 0., 0., 0.], [0., 2., 0., 0.], [0., 0., 5., 0.]], [20, 21]),
        ] {
            let [truth, predicted] = [1, 2].map(|count| {
                Vec::from_iter((0..24).map(|i| u16::from(lesion[..count].contains(&i))))
            });
            let (grid, predictions) =
                (&Grid::new(shape, affine).unwrap(), &[("model".into(), predicted)]);
            let picture = Picture::new(
                String::new(),
                &Volume { grid, image: &[0.0; 24], truth: &truth, predictions },
            );
            assert_eq!((picture.size, picture.spacing), ([4, 3], [1.0, 2.0]));
            assert_eq!(picture.panels[1].1, ["M0 0h1v1H0z", "M1 0h1v1H1z", ""]);
        }
    }
}
