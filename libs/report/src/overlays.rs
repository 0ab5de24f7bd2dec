//! A page with each case's mask on its scan, for finding by eye those that do not belong together.

use maud::html;

use crate::Picture;
use crate::html::document;

/// Of the page that [`overlays`] makes.
pub const OVERLAYS_TITLE: &str = "Willis: masks on their scans";

/// The page for pictures without predictions. `data` says whose they are.
pub fn overlays<'a>(data: &str, pictures: impl IntoIterator<Item = &'a Picture>) -> String {
    let body = html! {
        h1 { (OVERLAYS_TITLE) }
        p.quiet {
            (data) ": the axial slice with the most " span.right { "labelled" }
            " voxels, front upwards. Point at a picture to see it without its mask."
        }
        .plots {
            @for (index, picture) in pictures.into_iter().enumerate() {
                .overlay { (picture.draw(&format!("slice-{index}"))) }
            }
        }
    };
    document(OVERLAYS_TITLE, &body)
}
