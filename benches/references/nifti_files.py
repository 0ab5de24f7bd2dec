"""Write the files of libs/imaging/tests/oracles/nifti with nibabel and SimpleITK."""

import itertools
from pathlib import Path

import nibabel
import numpy as np
import SimpleITK
from nibabel.eulerangles import euler2mat

FOLDER = Path(__file__).parents[2] / "libs/imaging/tests/oracles/nifti"
CLASSES = {
    ("1", "nii"): nibabel.Nifti1Image,
    ("1", "hdr"): nibabel.Nifti1Pair,
    ("2", "nii"): nibabel.Nifti2Image,
    ("2", "hdr"): nibabel.Nifti2Pair,
}
UNITS = {"mm": 1.0, "meter": 1e3, "micron": 1e-3}


def oblique(angles: list[float], spacing: list[float], origin: list[float]) -> np.ndarray:
    return nibabel.affines.from_matvec(euler2mat(*angles) * spacing, origin)


def write_forms() -> None:
    """One volume in each version, byte order and packing, and in turn each unit and transform."""
    affine = oblique([0.3, -0.2, 0.1], [-1.5, 2, 3], [10, -20, 5])
    values = np.arange(24).reshape((2, 3, 4, 1), order="F")
    forms = itertools.product(CLASSES.items(), {"little": "<", "big": ">"}.items())
    for index, (((version, ending), kind), (order, mark)) in enumerate(forms):
        unit, transform = list(UNITS)[index % 3], ["qform", "sform"][(index + index // 2) % 2]
        header = kind.header_class(endianness=mark)
        header.set_data_dtype(["i2", "u1", "f8", "i4"][index % 4])
        header.set_xyzt_units(unit)
        image = kind(values.astype(header.get_data_dtype()), None, header)
        scaled = np.diag([1 / UNITS[unit]] * 3 + [1]) @ affine
        image.set_qform(scaled, int(transform == "qform"))
        image.set_sform(scaled if transform == "sform" else None, int(transform == "sform"))
        image.header.set_slope_inter(0.5, -3)
        gzip = ".gz" if order == "big" else ""
        nibabel.save(image, FOLDER / f"form-{version}-{order}-{unit}-{transform}.{ending}{gzip}")


def write_resampling() -> None:
    """Noise on one grid, and what ITK makes of it on another that reaches beyond it."""
    noise = np.random.default_rng(0).normal(size=(9, 8, 5)).astype("f4")
    source, target = FOLDER / "source.nii", FOLDER / "resampled.nii"
    grid = oblique([0.3, -0.2, 0.1], [-1, 1.2, 2.5], [4, -4, -5])
    nibabel.save(nibabel.Nifti1Image(noise, grid), source)
    grid = oblique([-0.1, 0.15, 0], [1.7, 1.5, 2], [-5, -4, -5])
    nibabel.save(nibabel.Nifti1Image(np.zeros((7, 6, 6), "f4"), grid), target)
    moving, fixed = (SimpleITK.ReadImage(path) for path in (source, target))
    SimpleITK.WriteImage(SimpleITK.Resample(moving, fixed), target)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    write_forms()
    write_resampling()
