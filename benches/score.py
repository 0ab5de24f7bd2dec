"""Time `willis score` with all its metrics, and MONAI's Dice, HD95 and ASD, on the same masks.

Each mask in a folder is scored against a shifted copy. Both programs read the files, and MONAI's
time leaves out its import.
"""

import argparse
import importlib
import json
import subprocess
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
import torch

# MONAI 1.6.2 uses this on import, for a network, and PyTorch 2.16 no longer has it.
vars(torch.jit).setdefault("interface", lambda interface: interface)
metrics = importlib.import_module("monai.metrics")

KEYS = ("dice", "hd95", "asd")


def write_pairs(masks: list[Path], work: Path, copies: int) -> None:
    random = np.random.default_rng(0)
    for side in ("truth", "prediction"):
        (work / side).mkdir()
    for index, path in enumerate(masks):
        mask = nibabel.load(path)
        shifted = np.roll(np.asarray(mask.dataobj), random.integers(1, 5, 3), (0, 1, 2))
        nibabel.save(nibabel.Nifti1Image(shifted, mask.affine), work / f"{index}.nii.gz")
        for copy in range(copies):
            (work / "truth" / f"{copy}-{index}.nii.gz").symlink_to(path)
            (work / "prediction" / f"{copy}-{index}.nii.gz").symlink_to(work / f"{index}.nii.gz")


def run_willis(willis: str, work: Path) -> tuple[float, float, dict[str, list[float]]]:
    """Seconds, peak MiB, and each case's figures."""
    command = [willis, "score", "--json"]
    command += ["--truth", str(work / "truth"), "--prediction", str(work / "prediction")]
    # A child's own peak would include the memory of this process, which it starts as a copy of.
    timed = ["/usr/bin/time", "--format=%e %M", *command]
    result = subprocess.run(timed, check=True, capture_output=True, text=True)
    seconds, kibibytes = map(float, result.stderr.split()[-2:])
    cases = json.loads(result.stdout)["cases"]
    figures = {name: [case["labels"]["1"][key] for key in KEYS] for name, case in cases.items()}
    return seconds, kibibytes / 1024, figures


def run_monai(work: Path, name: str) -> list[float]:
    scans = [nibabel.load(work / side / f"{name}.nii.gz") for side in ("prediction", "truth")]
    masks = [torch.from_numpy(np.asarray(scan.dataobj) == 1)[None, None] for scan in scans]
    spacing = [float(side) for side in scans[1].header.get_zooms()]
    return [
        metrics.compute_dice(*masks).item(),
        metrics.compute_hausdorff_distance(*masks, True, percentile=95, spacing=spacing).item(),
        metrics.compute_average_surface_distance(*masks, True, spacing=spacing).item(),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("masks", type=Path, help="a folder of binary .nii.gz masks")
    parser.add_argument("--willis", default="target/release/willis", help="the binary")
    args = parser.parse_args()
    masks = sorted(args.masks.resolve().glob("*.nii.gz"))
    for copies in (1, 5):
        with tempfile.TemporaryDirectory() as folder:
            write_pairs(masks, Path(folder), copies)
            seconds, memory, ours = run_willis(args.willis, Path(folder))
            print(f"Willis, {len(ours)} cases: {seconds:.2f} s, {memory:.0f} MiB", flush=True)
            if copies == 1:
                start = time.monotonic()
                theirs = [run_monai(Path(folder), name) for name in ours]
                peer = time.monotonic() - start
                error = np.abs(np.array(theirs) - np.array(list(ours.values()))).max()
                print(f"MONAI: {peer:.1f} s, or {peer / seconds:.1f} times as long")
                print(f"The figures differ by at most {error:.1e}")


if __name__ == "__main__":
    main()
