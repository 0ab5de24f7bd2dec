//! Counting the separate pieces of a 2D mask.

use std::ops::Range;

/// The number of 8-connected components of an image of this many rows and columns.
pub fn count_components([rows, columns]: [usize; 2], is_set: impl Fn([usize; 2]) -> bool) -> usize {
    // A forest over the runs of set pixels: each starts as a component, and joining two ends one.
    let mut parents: Vec<usize> = Vec::new();
    let mut components = 0;
    let mut above: Vec<(Range<usize>, usize)> = Vec::new();
    for row in 0..rows {
        let (mut runs, mut column, mut first_near) = (Vec::new(), 0, 0);
        while let Some(start) = (column..columns).find(|&column| is_set([row, column])) {
            column = (start..columns).find(|&column| !is_set([row, column])).unwrap_or(columns);
            let id = parents.len();
            parents.push(id);
            components += 1;
            first_near += above[first_near..].iter().take_while(|(run, _)| run.end < start).count();
            for (_, other) in above[first_near..].iter().take_while(|(run, _)| run.start <= column)
            {
                let other = root(&mut parents, *other);
                components -= usize::from(other != id);
                parents[other] = id;
            }
            runs.push((start..column, id));
        }
        above = runs;
    }
    components
}

fn root(parents: &mut [usize], mut node: usize) -> usize {
    while parents[node] != node {
        parents[node] = parents[parents[node]];
        node = parents[node];
    }
    node
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn corners_connect_and_gaps_do_not() {
        for (picture, expected) in [
            (["....", "....", "...."], 0),
            (["#..#", ".##.", "#..#"], 1),
            (["#.#.", "....", ".#.#"], 4),
            (["###.", "#.#.", "###."], 1),
            (["#.#.", "#.#.", "###."], 1),
            (["#...", "..#.", "#..#"], 3),
        ] {
            let found =
                count_components([3, 4], |[row, column]| picture[row].as_bytes()[column] == b'#');
            assert_eq!(found, expected, "{picture:?}");
        }
    }
}
