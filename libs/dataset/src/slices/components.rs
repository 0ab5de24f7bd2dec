//! Counting the pieces of a mask in each of its slices.

use std::collections::BTreeMap;

use willis_imaging::{Connectivity, Plane, Region};

/// For each plane and slice, the number of separate pieces that all classes but background form.
pub(crate) fn components_per_slice(
    shape: [usize; 3],
    classes: &[u8],
) -> BTreeMap<Plane, Vec<usize>> {
    // Most slices are empty, which this finds with vector instructions.
    let mut marked = shape.map(|side| vec![0u8; side]);
    for (row, classes) in classes.chunks_exact(shape[0]).enumerate() {
        marked[0].iter_mut().zip(classes).for_each(|(mark, class)| *mark |= class);
        let any = classes.iter().fold(0, |any, class| any | class);
        marked[1][row % shape[1]] |= any;
        marked[2][row / shape[1]] |= any;
    }
    let counts = |plane: Plane| {
        let count = |(index, &mark): (usize, &u8)| {
            let slice = plane.slice(shape, index);
            if mark == 0 {
                0
            } else {
                let [rows, columns] = slice.size;
                let is_set =
                    |pixel: usize| classes[slice.voxel([pixel / columns, pixel % columns])] != 0;
                Region::from_fn([columns, rows, 1], is_set).components(Connectivity::Corners).len()
            }
        };
        (plane, marked[plane.axes()[0]].iter().enumerate().map(count).collect())
    };
    Plane::ALL.map(counts).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn foreground_is_found_in_the_slices_that_show_it() {
        let shape = [5, 4, 3];
        let mut classes = [0; 60];
        for [x, y, z] in [[0, 1, 2], [4, 2, 2]] {
            classes[x + 5 * (y + 4 * z)] = 2;
        }
        let found: Vec<_> = components_per_slice(shape, &classes).into_values().collect();
        assert_eq!(found, [vec![0, 0, 2], vec![0, 1, 1, 0], vec![1, 0, 0, 0, 1]]);
        assert_eq!(classes[Plane::Axial.slice(shape, 2).voxel([2, 4])], 2);
        assert_eq!(classes[Plane::Coronal.slice(shape, 2).voxel([2, 4])], 2);
        assert_eq!(classes[Plane::Sagittal.slice(shape, 0).voxel([2, 1])], 2);
    }
}
