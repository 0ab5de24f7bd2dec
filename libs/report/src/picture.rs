//! One slice of a case, with each model's errors drawn on it.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use maud::{Html, html};
use serde::{Deserialize, Serialize};
use willis_imaging::{Grid, Orientation, Plane, Region, Slice, percentile};

/// The style classes of the voxels that are right, false or mislabelled, and missed.
const KINDS: [&str; 3] = ["right", "false", "missed"];

/// At most so many voxels decide what is black and what is white in a whole scan.
const WINDOW_VOXELS: usize = 100_000;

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

/// A [`Volume`] in canonical order, ready to be cut anywhere.
pub struct Stack {
    shape: [usize; 3],
    spacing: [f64; 3],
    image: Vec<f32>,
    /// The truth and then each model, with their captions.
    masks: Vec<(String, Vec<u16>)>,
}

/// A slice of a [`Stack`]. The patient's left is on the left; the top is the front in an axial slice,
/// and the head's top in the others.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Picture {
    /// Which case it is, and why it is shown.
    caption: String,
    #[serde(default)]
    plane: Plane,
    /// Columns and rows.
    size: [usize; 2],
    /// In millimetres, likewise.
    spacing: [f64; 2],
    /// In base 64.
    png: String,
    /// The truth and then each model: its caption, and an SVG path for each of [`KINDS`].
    panels: Vec<(String, [String; 3])>,
}

impl Stack {
    /// Turns the volume.
    pub fn new(volume: &Volume) -> Self {
        let orientation = Orientation::of(volume.grid);
        let turned = |mask: &[u16]| orientation.to_canonical(mask);
        let mut masks = vec![("truth".to_owned(), turned(volume.truth))];
        masks.extend(
            volume.predictions.iter().map(|(caption, mask)| (caption.clone(), turned(mask))),
        );
        Self {
            shape: orientation.canonical_shape(),
            spacing: orientation.per_canonical_axis(volume.grid.spacing()),
            image: orientation.to_canonical(volume.image),
            masks,
        }
    }

    /// How many a plane has.
    pub fn slices(&self, plane: Plane) -> usize {
        plane.slice_count(self.shape)
    }

    /// The slice with the most true voxels, or without any the most predicted ones.
    pub fn busiest(&self, plane: Plane) -> usize {
        let (slices, stride) = (self.slices(plane), plane.slice(self.shape, 1).voxel([0, 0]));
        let marked = |(_, mask): &(String, Vec<u16>)| {
            let mut counts = vec![0; slices];
            for (voxel, _) in mask.iter().enumerate().filter(|(_, own)| **own != 0) {
                counts[voxel / stride % slices] += 1;
            }
            counts
        };
        let counts: Vec<Vec<usize>> = self.masks.iter().map(marked).collect();
        let interest = |&slice: &usize| {
            let all: usize = counts.iter().map(|own| own[slice]).sum();
            (counts[0][slice], all, slices - slice.abs_diff(slices / 2))
        };
        (0..slices).max_by_key(interest).expect("a volume has a slice")
    }

    /// One of [`Self::slices`]. Its greys mean the same as in the others.
    pub fn picture(&self, plane: Plane, slice: usize) -> Picture {
        // An odd step does not keep to a few columns.
        let some = self.image.iter().step_by((self.image.len() / WINDOW_VOXELS) | 1);
        self.cut(plane, slice, window(some.copied()))
    }

    /// The voxel of each pixel. Canonical rows run to the front or up, and a picture's run downwards.
    fn voxels(&self, plane: Plane, slice: usize) -> Vec<usize> {
        let slice @ Slice { size: [rows, columns], .. } = plane.slice(self.shape, slice);
        let row = |row| (0..columns).map(move |column| slice.voxel([row, column]));
        (0..rows).rev().flat_map(row).collect()
    }

    fn cut(&self, plane: Plane, slice: usize, [dark, bright]: [f64; 2]) -> Picture {
        let ([rows, columns], voxels) =
            (plane.slice(self.shape, slice).size, self.voxels(plane, slice));
        let grey = |&voxel: &usize| {
            (255.0 * (f64::from(self.image[voxel]) - dark) / (bright - dark)) as u8
        };
        let grey: Vec<_> = voxels.iter().map(grey).collect();
        let panel = |(caption, mask): &(String, Vec<u16>)| {
            let kind = |pixel: usize| match (self.masks[0].1[voxels[pixel]], mask[voxels[pixel]]) {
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
        let [_, along, across] = plane.axes().map(|axis| self.spacing[axis]);
        Picture {
            caption: String::new(),
            plane,
            size: [columns, rows],
            spacing: [across, along],
            png: STANDARD.encode(png(&grey, [columns, rows]).expect("the pixels fill the picture")),
            panels: self.masks.iter().map(panel).collect(),
        }
    }
}

/// The intensities that are drawn black and white.
fn window(values: impl Iterator<Item = f32> + Clone) -> [f64; 2] {
    [0.5, 99.5].map(|percent| percentile(values.clone().map(f64::from), percent))
}

impl Picture {
    /// Of the [busiest](Stack::busiest) axial slice.
    pub fn new(caption: String, stack: &Stack) -> Self {
        let slice = stack.busiest(Plane::Axial);
        let values = stack.voxels(Plane::Axial, slice).into_iter().map(|voxel| stack.image[voxel]);
        Self { caption, ..stack.cut(Plane::Axial, slice, window(values)) }
    }

    /// What its colours mean.
    pub fn legend() -> Html {
        html! {
            "Voxels are " span.right { "right" } ", " span class="false" { "false or mislabelled" } " or " span.missed { "missed" } "."
        }
    }

    /// `id` is unique in the page, so that the panels share one copy of the slice.
    pub fn draw(&self, id: &str) -> Html {
        let [left, right] = if self.plane == Plane::Sagittal { ["P", "A"] } else { ["L", "R"] };
        let ([columns, rows], [across, along]) = (self.size, self.spacing);
        let height = 100.0 * (rows as f64 * along) / (columns as f64 * across);
        let scale = format!("scale({} {})", 100.0 / columns as f64, height / rows as f64);
        html! {
            @if !self.caption.is_empty() { h4 { (self.caption) } }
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
                            text x="2" y=(height / 2.0) { (left) }
                            text x="98" y=(height / 2.0) text-anchor="end" { (right) }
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
            let stack = Stack::new(&Volume { grid, image: &[0.0; 24], truth: &truth, predictions });
            let picture = Picture::new(String::new(), &stack);
            assert_eq!((picture.size, picture.spacing), ([4, 3], [1.0, 2.0]));
            assert_eq!(picture.panels[1].1, ["M0 0h1v1H0z", "M1 0h1v1H1z", ""]);

            // It is in the upper slice, and a sagittal one has the front on the right.
            let others =
                [Plane::Coronal, Plane::Sagittal].map(|own| stack.picture(own, stack.busiest(own)));
            assert_eq!((others[0].size, others[0].spacing), ([4, 2], [1.0, 5.0]));
            assert_eq!(others[0].panels[1].1, ["M0 0h1v1H0z", "M1 0h1v1H1z", ""]);
            assert_eq!((others[1].size, others[1].spacing), ([3, 2], [2.0, 5.0]));
            assert_eq!(others[1].panels[1].1, ["M2 0h1v1H2z", "", ""]);
        }
    }
}
