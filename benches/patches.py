"""Time the cutting and augmenting of patches in Willis and in nnunetv2, on one thread each.

The case is noise, a quarter larger than a patch, with a labelled box in its middle. nnU-Net's side
is its loader's crop and transforms; its reading of a file and its coarser targets are left out.
"""

import argparse
import json
import subprocess
import time
from types import SimpleNamespace

import numpy as np
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer


def peer_rate(size: list[int], count: int) -> float:
    """Samples a second."""
    trainer = SimpleNamespace(
        configuration_manager=SimpleNamespace(patch_size=size), print_to_log_file=lambda _: None
    )
    configure = nnUNetTrainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size
    rotation, is_flat, reach, mirrored = configure(trainer)
    transforms = nnUNetTrainer.get_training_transforms(size, rotation, None, mirrored, is_flat)
    extent = [side + side // 4 for side in size]
    image = np.random.default_rng(0).standard_normal((1, *extent), np.float32)
    classes = np.zeros(image.shape, np.int16)
    classes[(0, *(slice(side // 3, side * 2 // 3 + 1) for side in extent))] = 1
    box = [[(side - own) // 2, (side + own) // 2] for side, own in zip(extent, map(int, reach))]

    def sample() -> None:
        transforms(
            image=torch.from_numpy(crop_and_pad_nd(image, box, 0)),
            segmentation=torch.from_numpy(crop_and_pad_nd(classes, box, -1)),
        )

    sample()
    start = time.perf_counter()
    for _ in range(count):
        sample()
    return count / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", metavar="SIZE:COUNT", help="as 128x128x128:100")
    parser.add_argument("--willis", default="target/release/willis", help="the binary")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    print("| Patch | Count | Willis, per s | nnunetv2, per s | Ratio |\n|---|---|---|---|---|")
    for size, count in (job.split(":") for job in args.jobs):
        command = [args.willis, "bench", "patches", "--json", "--size", size, "--count", count]
        ours = json.loads(subprocess.check_output(command))["samples_per_s"]
        theirs = peer_rate([int(side) for side in size.split("x")], int(count))
        print(f"| {size} | {count} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.1f} |", flush=True)


if __name__ == "__main__":
    main()
