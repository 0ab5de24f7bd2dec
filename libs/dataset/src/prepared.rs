//! A case on a network's grid. Its file is safetensors with `image` (f32; channel, then three axes),
//! `classes` (u8), and lists of voxel indices (u32) named `label.N` and `annotated`.

use anyhow::{Context, bail};
use bytes::Bytes;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use willis_imaging::{IGNORED, Labelling, reversed};
use willis_random::Key;

/// A label with more voxels lists this many, or a hundredth of them, as in nnU-Net.
const LOCATIONS: usize = 10_000;

/// The voxels of a preprocessed case. Clones share them.
#[derive(Clone, Debug)]
pub struct CaseVoxels {
    extent: [usize; 3],
    image: Bytes,
    classes: Bytes,
    labelled: Vec<Bytes>,
    annotated: Bytes,
}

/// Keeps the values' alignment, which a `Vec<u8>` would not promise.
fn as_bytes<T: bytemuck::Pod + Send>(values: Vec<T>) -> Bytes {
    struct Owner<T>(Vec<T>);
    impl<T: bytemuck::Pod> AsRef<[u8]> for Owner<T> {
        fn as_ref(&self) -> &[u8] {
            bytemuck::cast_slice(&self.0)
        }
    }
    Bytes::from_owner(Owner(values))
}

/// Empty bytes point anywhere, and so cannot be cast.
fn indices(bytes: &[u8]) -> &[u32] {
    if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) }
}

impl CaseVoxels {
    /// `image` holds channel after channel. A scan without a mask has no classes.
    pub fn new(extent: [usize; 3], image: Vec<f32>, classes: Vec<u8>) -> Self {
        Self {
            extent,
            image: as_bytes(image),
            classes: classes.into(),
            labelled: Vec::new(),
            annotated: Bytes::new(),
        }
    }

    /// Lists voxels for patches to be centred on.
    #[must_use]
    pub fn with_locations(self, labelling: &Labelling) -> Self {
        let locations = |classes: &[u8]| {
            let mut wanted = [false; 256];
            classes.iter().for_each(|&class| wanted[usize::from(class)] = true);
            let voxels = (0..).zip(&self.classes).filter(|voxel| wanted[usize::from(*voxel.1)]);
            let all: Vec<u32> = voxels.map(|voxel| voxel.0).collect();
            let count = LOCATIONS.max(all.len().div_ceil(100));
            if all.len() <= count {
                return as_bytes(all);
            }
            as_bytes((0..count).map(|i| all[Key::new(0).permute(i, all.len())]).collect())
        };
        let labelled =
            labelling.classes_of_labels().iter().map(|classes| locations(classes)).collect();
        let annotated =
            labelling.ignore.map_or(Bytes::new(), |_| locations(&Vec::from_iter(0..IGNORED)));
        Self { labelled, annotated, ..self }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut tensors = vec![
            (
                "image".into(),
                Dtype::F32,
                [&[self.channels().len()], &self.extent[..]].concat(),
                &self.image,
            ),
            ("classes".into(), Dtype::U8, self.extent.into(), &self.classes),
        ];
        let lists = (0..).map(|index| format!("label.{index}")).zip(&self.labelled);
        for (name, list) in lists.chain([("annotated".into(), &self.annotated)]) {
            tensors.push((name, Dtype::U32, vec![indices(list).len()], list));
        }
        let views = tensors.into_iter().map(|(name, dtype, shape, bytes)| {
            (name, TensorView::new(dtype, shape, bytes).expect("shapes match their data"))
        });
        safetensors::serialize(views, None).expect("the tensors fit a header")
    }

    /// Refers to the file's bytes without copying them.
    pub(crate) fn parse(file: &Bytes) -> anyhow::Result<Self> {
        let tensors = SafeTensors::deserialize(file)?;
        let bytes = |name: &str| tensors.tensor(name).map(|tensor| file.slice_ref(tensor.data()));
        let &[z, y, x] = tensors.tensor("classes")?.shape() else {
            bail!("its classes are not a volume")
        };
        let image = bytes("image")?;
        bytemuck::try_cast_slice::<_, f32>(&image).ok().context("its image is misaligned")?;
        Ok(Self {
            extent: [z, y, x],
            image,
            classes: bytes("classes")?,
            labelled: (0..).map_while(|index| bytes(&format!("label.{index}")).ok()).collect(),
            annotated: bytes("annotated")?,
        })
    }

    /// Its sides; the last varies fastest.
    pub fn extent(&self) -> [usize; 3] {
        self.extent
    }

    /// Its sides; the first varies fastest.
    pub fn shape(&self) -> [usize; 3] {
        reversed(self.extent)
    }

    /// Each channel's normalised volume.
    pub fn channels(&self) -> impl ExactSizeIterator<Item = &[f32]> {
        bytemuck::cast_slice(&self.image).chunks_exact(self.extent.iter().product())
    }

    /// See [`Labelling`].
    pub fn classes(&self) -> &[u8] {
        &self.classes
    }

    /// Some voxels of each label that the case has.
    pub(crate) fn labelled(&self) -> Vec<&[u32]> {
        self.labelled.iter().map(|list| indices(list)).filter(|list| !list.is_empty()).collect()
    }

    /// Some voxels that are not ignored, if the dataset ignores any.
    pub(crate) fn annotated(&self) -> &[u32] {
        indices(&self.annotated)
    }
}
