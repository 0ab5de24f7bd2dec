//! The file of a prepared case: safetensors with `image` (f32; channel, z, y, x) and `classes`
//! (u8; z, y, x), where x runs to the right, y to the front and z upwards.

use anyhow::{Context, bail};
use bytes::Bytes;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::case::LoadedCase;

pub(crate) fn encode(case: &LoadedCase) -> Vec<u8> {
    let [x, y, z] = case.summary.canonical_shape;
    let image = case.channels.concat();
    let image_shape = vec![case.channels.len(), z, y, x];
    let tensors = [
        ("image", TensorView::new(Dtype::F32, image_shape, bytemuck::cast_slice(&image))),
        ("classes", TensorView::new(Dtype::U8, vec![z, y, x], &case.classes)),
    ];
    let tensors = tensors.map(|(name, view)| (name, view.expect("shapes match their data")));
    safetensors::serialize(tensors, None).expect("two tensors fit a header")
}

/// The voxels of a prepared case. Clones share them.
#[derive(Clone, Debug)]
pub struct CaseVoxels {
    shape: [usize; 3],
    image: Bytes,
    classes: Bytes,
}

impl CaseVoxels {
    /// Refers to the file's bytes without copying them.
    pub(crate) fn parse(file: &Bytes) -> anyhow::Result<Self> {
        let tensors = SafeTensors::deserialize(file)?;
        let (image, classes) = (tensors.tensor("image")?, tensors.tensor("classes")?);
        let &[z, y, x] = classes.shape() else { bail!("its classes are not a volume") };
        bytemuck::try_cast_slice::<_, f32>(image.data()).ok().context("its image is misaligned")?;
        Ok(Self {
            shape: [x, y, z],
            image: file.slice_ref(image.data()),
            classes: file.slice_ref(classes.data()),
        })
    }

    /// A case from channels and classes in canonical order.
    pub fn new(shape: [usize; 3], channels: &[Vec<f32>], classes: Vec<u8>) -> Self {
        struct Floats(Vec<f32>);
        impl AsRef<[u8]> for Floats {
            fn as_ref(&self) -> &[u8] {
                bytemuck::cast_slice(&self.0)
            }
        }
        Self { shape, image: Bytes::from_owner(Floats(channels.concat())), classes: classes.into() }
    }

    /// Right, anterior, superior; the first varies fastest.
    pub fn shape(&self) -> [usize; 3] {
        self.shape
    }

    /// Each channel's normalised volume.
    pub fn channels(&self) -> impl ExactSizeIterator<Item = &[f32]> {
        bytemuck::cast_slice(&self.image).chunks_exact(self.classes.len())
    }

    /// 0 for background, and `n` for the dataset's `n`th label.
    pub fn classes(&self) -> &[u8] {
        &self.classes
    }
}
