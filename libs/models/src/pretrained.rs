//! Starting from someone else's weights: a safetensors file or a PyTorch checkpoint.

use anyhow::{bail, ensure};
use willis_study::{Matched, Part};

use crate::Network;
use crate::foreign::{Tensors, read};
use crate::named::to_channels_last;
use crate::parameters::Entry;

impl Network {
    /// Overwrites the parameters in `values` that a file has under their name and shape.
    ///
    /// A file's names may carry a prefix of their own (`module.`, `state_dict.`), and an encoder's
    /// may lack the one that this network gives them. A file that lacks most of every branch of the
    /// encoder is for another network, and is refused.
    pub fn load_pretrained(
        &self,
        file: &[u8],
        part: Part,
        values: &mut [f32],
    ) -> anyhow::Result<Matched> {
        let tensors = read(file)?;
        let in_encoder =
            |entry: &Entry| self.module.encoder.iter().any(|start| entry.name.starts_with(start));
        let entries = self.parameters.entries();
        let encoder: Vec<_> = entries.iter().filter(|entry| in_encoder(entry)).collect();
        let naming = Naming::best(&tensors, &encoder, self.module.encoder[0]);

        self.check_fit(&tensors, &naming)?;

        let mut matched = Matched { network_values: values.len(), ..Matched::default() };
        for entry in entries.iter().filter(|entry| part == Part::Whole || in_encoder(entry)) {
            match naming.find(&tensors, entry) {
                Some((shape, stored)) if *shape == entry.shape => {
                    ensure!(
                        stored.iter().all(|value| value.is_finite()),
                        "its {} is not finite",
                        entry.name
                    );
                    values[entry.place.clone()].copy_from_slice(&to_channels_last(stored, shape));
                    matched.tensors += 1;
                    matched.values += stored.len();
                }
                Some((shape, _)) => matched
                    .other_shape
                    .push(format!("{} is {shape:?}, not {:?}", entry.name, entry.shape)),
                None => matched.missing.push(entry.name.clone()),
            }
        }
        Ok(matched)
    }

    fn check_fit(&self, tensors: &Tensors, naming: &Naming) -> anyhow::Result<()> {
        let branch = |start: &'static str| {
            self.parameters.entries().iter().filter(move |entry| entry.name.starts_with(start))
        };
        let stored_shape = |entry: &Entry| naming.find(tensors, entry).map(|(shape, _)| shape);
        let fits = |entry: &&Entry| stored_shape(entry) == Some(&entry.shape);
        let size = |entry: &Entry| entry.place.len();
        let is_filled = |&start| {
            2 * branch(start).filter(fits).map(size).sum::<usize>() >= branch(start).map(size).sum()
        };
        if self.module.encoder.iter().any(is_filled) {
            return Ok(());
        }
        let misfit =
            branch(self.module.encoder[0]).find(|entry| !fits(entry)).expect("it is not filled");
        let Entry { name, shape, .. } = misfit;
        match stored_shape(misfit) {
            Some(stored) => bail!(
                "it fits less than half of the encoder: its {name} is {stored:?}, not {shape:?}. Check the width"
            ),
            None => bail!(
                "it fits less than half of the encoder: it has no {name}. Check the architecture, and for a U-Net the size, which sets the number of stages"
            ),
        }
    }
}

/// How a file's names derive from ours.
struct Naming<'a> {
    added: &'a str,
    removed: &'a str,
}

impl<'a> Naming<'a> {
    /// The one that finds most of the encoder; of equals, the one that adds least. A checkpoint
    /// may hold several copies, as nnU-Net's does.
    fn best(tensors: &'a Tensors, encoder: &[&Entry], encoder_prefix: &'a str) -> Self {
        let mut namings = vec![Naming { added: "", removed: "" }];
        for removed in ["", encoder_prefix] {
            let probes: Vec<_> = encoder
                .iter()
                .filter_map(|entry| entry.name.strip_prefix(removed))
                .take(8)
                .collect();
            let prefixes = tensors
                .keys()
                .flat_map(|name| probes.iter().filter_map(|probe| name.strip_suffix(probe)));
            namings.extend(prefixes.map(|added| Naming { added, removed }));
        }
        let found = |naming: &Naming| {
            encoder.iter().filter(|entry| naming.find(tensors, entry).is_some()).count()
        };
        let best = namings.into_iter().min_by_key(|naming| {
            (std::cmp::Reverse(found(naming)), naming.removed.len(), naming.added.len())
        });
        best.expect("there is always the plain naming")
    }

    fn find<'t>(&self, tensors: &'t Tensors, entry: &Entry) -> Option<&'t (Vec<usize>, Vec<f32>)> {
        tensors.get(&format!("{}{}", self.added, entry.name.strip_prefix(self.removed)?))
    }
}
