//! Fetching a volume, whether it is one file or a header and an image.

use bytes::Bytes;
use willis_imaging::{NiftiError, join_pair, nifti_stem};
use willis_store::{Error, Folder};

use crate::{Problem, compute};

/// The bytes of a single NIfTI file with the contents of the volume of this name.
pub async fn read_volume(folder: &Folder, name: &str) -> Result<Bytes, Problem> {
    let problem = |message: String| Problem::new(folder.address(name), message);
    let file = folder.read(name).await.map_err(|error| problem(error.to_string()))?;
    let Some(images) = image_names(name) else { return Ok(file) };
    for (name, is_gzipped) in images {
        match folder.read(&name).await {
            Ok(image) => {
                let joined = compute(move || join_pair(&file, &image, is_gzipped)).await;
                return joined.map(Bytes::from).map_err(|error| problem(error.to_string()));
            }
            Err(Error::NotFound(_)) => {}
            Err(error) => return Err(problem(error.to_string())),
        }
    }
    Err(problem(NiftiError::NoImage.to_string()))
}

/// If this is a pair's header, what its image may be named, and whether it is then gzipped. One
/// that is compressed like the header comes first.
fn image_names(header: &str) -> Option<[(String, bool); 2]> {
    let stem = nifti_stem(header)?;
    let (kind, compression) = header[stem.len()..].split_at(".hdr".len());
    let (plain, gz) = match kind {
        ".HDR" => (".IMG", ".GZ"),
        _ if kind.eq_ignore_ascii_case(".hdr") => (".img", ".gz"),
        _ => return None,
    };
    Some(match compression {
        "" => [(format!("{stem}{plain}"), false), (format!("{stem}{plain}{gz}"), true)],
        own => [(format!("{stem}{plain}{own}"), true), (format!("{stem}{plain}"), false)],
    })
}

/// If this is a pair's image, the name of the header that is compressed like it.
pub(crate) fn header_name(image: &str) -> Option<String> {
    [(".img", ".hdr"), (".img.gz", ".hdr.gz"), (".IMG", ".HDR"), (".IMG.GZ", ".HDR.GZ")]
        .into_iter()
        .find_map(|(own, header)| Some(format!("{}{header}", image.strip_suffix(own)?)))
}
