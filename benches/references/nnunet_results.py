"""Write the files of tests/nnunet that come from nnunetv2: see the README there."""

import json
import os
import shutil
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import nibabel
import numpy as np
import torch
from scipy.ndimage import gaussian_filter

OUT = Path(__file__).resolve().parents[2] / "tests" / "nnunet"
WORK = Path(tempfile.mkdtemp())
for name in ("raw", "preprocessed", "results"):
    os.environ[f"nnUNet_{name}"] = str(WORK / name)

Json = dict[str, Any]


def write_json(path: Path, value: Json) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value) + "\n")


def read_fixture(name: str) -> Json:
    return json.loads((OUT / "plans" / f"{name}.json").read_text())


def plan_residual(case: str, size: str) -> Json:
    from nnunetv2.experiment_planning.experiment_planners.residual_unets import (
        residual_encoder_unet_planners as planners,
    )

    fingerprint, dataset = read_fixture(f"{case}.fingerprint"), f"Dataset001_{case}"
    files = {"a": {"images": ["a_0000.nii.gz"], "label": "a.nii.gz"}}
    description = fingerprint["dataset"] | {"dataset": files}
    description["overwrite_image_reader_writer"] = "SimpleITKIO"
    write_json(WORK / "raw" / dataset / "dataset.json", description)
    write_json(WORK / "preprocessed" / dataset / "dataset_fingerprint.json", fingerprint)
    planner = getattr(planners, f"nnUNetPlannerResEnc{size}")(dataset)
    planner.plan_experiment()
    plans = WORK / "preprocessed" / dataset / f"{planner.plans_identifier}.json"
    return json.loads(plans.read_text())


def write_scans() -> None:
    """A head in zeros with a hole in it, stored sagittally and mirrored, in thick slices."""
    random, shape = np.random.default_rng(0), (9, 26, 22)
    radii = [np.linspace(-1.3, 1.2, side) ** 2 for side in shape]
    head = np.sum(np.meshgrid(*radii, indexing="ij"), axis=0) < 1
    head[4, 12:14, 10] = False
    affine = np.array([[0, 0, -1.1, 9], [0, 0.9, 0, -4], [4.0, 0, 0, 2], [0, 0, 0, 1]])
    (OUT / "scans").mkdir(exist_ok=True)
    for channel in range(2):
        voxels = (500 + 3000 * gaussian_filter(random.normal(size=shape), 1)) * head
        scan = nibabel.Nifti1Image(voxels.astype(np.int16), affine)
        nibabel.save(scan, OUT / "scans" / f"head_{channel:04}.nii.gz")


def write_results(name: str, plans: Json, description: Json, mirrored: list[int]) -> None:
    """Two folds with random weights, and what nnU-Net predicts with them."""
    from nnunetv2.inference import predict_from_raw_data
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    folder = OUT / name
    description |= {"numTraining": 2, "file_ending": ".nii.gz"}
    write_json(folder / "plans.json", plans)
    write_json(folder / "dataset.json", description)
    manager = PlansManager(str(folder / "plans.json"))
    labels = manager.get_label_manager(description)
    for fold in range(2):
        torch.manual_seed(fold)
        network = nnUNetTrainer.build_network_architecture(
            manager, manager.get_configuration("small"), 2, labels.num_segmentation_heads, True
        )
        for parameter in network.parameters():
            parameter.data += 0.3 * torch.randn_like(parameter)
        # Without a head's bias, and with weights that cancel, every label is predicted somewhere.
        head = network.decoder.seg_layers[-1]
        head.bias.data.zero_()
        head.weight.data -= head.weight.data.mean(1, keepdim=True)
        checkpoint = {
            "network_weights": network.state_dict(),
            "init_args": {"configuration": "small", "device": torch.device("cpu")},
            "trainer_name": "nnUNetTrainer",
            "inference_allowed_mirroring_axes": tuple(mirrored) or None,
            "_best_ema": np.float32(0.5),
        }
        (folder / f"fold_{fold}").mkdir(exist_ok=True)
        torch.save(checkpoint, folder / f"fold_{fold}" / "checkpoint_final.pth")

    predictor = predict_from_raw_data.nnUNetPredictor(device=torch.device("cpu"))
    predictor.initialize_from_trained_model_folder(str(folder), None)
    scans = [str(OUT / "scans" / f"head_{channel:04}.nii.gz") for channel in range(2)]
    # nnU-Net adds up its windows in 16 bits, whose rounding would hide small faults.
    gaussian = cache(partial(predict_from_raw_data.compute_gaussian, dtype=torch.float32))
    with (
        patch.object(torch, "half", torch.float32),
        patch.object(predict_from_raw_data, "compute_gaussian", gaussian),
    ):
        predictor.predict_from_files_sequential([scans], [str(WORK / name)], True)
    shutil.copy(WORK / f"{name}.nii.gz", OUT / f"{name}.mask.nii.gz")
    probabilities = np.load(WORK / f"{name}.npz")["probabilities"][-2:].T
    scan = nibabel.load(scans[0])
    turned = (
        nibabel.as_closest_canonical(scan) if "Reorient" in plans["image_reader_writer"] else scan
    )
    to_file = nibabel.orientations.ornt_transform(
        nibabel.io_orientation(turned.affine), nibabel.io_orientation(scan.affine)
    )
    frames = nibabel.Nifti1Image(nibabel.apply_orientation(probabilities, to_file), scan.affine)
    nibabel.save(frames, OUT / f"{name}.probabilities.nii.gz")


def residual_with_regions(plans: Json) -> None:
    """Takes the scan as it is stored, and treats its thick axis separately."""
    full = plans["configurations"]["3d_fullres"]
    full["architecture"]["arch_kwargs"] |= {
        "n_stages": 3,
        "features_per_stage": [3, 5, 5],
        "kernel_sizes": [[1, 3, 3], [3, 3, 3], [3, 3, 3]],
        "strides": [[1, 1, 1], [1, 2, 2], [2, 2, 2]],
        "n_blocks_per_stage": [1, 2, 1],
        "n_conv_per_stage_decoder": [1, 2],
    }
    small = {
        "inherits_from": "3d_fullres",
        "patch_size": [10, 12, 16],
        "spacing": [3.0, 0.8, 0.7],
        "normalization_schemes": ["CTNormalization", "ZScoreNormalization"],
        "use_mask_for_norm": [False, True],
    }
    plans["configurations"] = {"3d_fullres": full, "small": small}
    plans |= {"transpose_forward": [2, 0, 1], "transpose_backward": [1, 2, 0]}
    intensities = plans["foreground_intensity_properties_per_channel"]
    intensities["1"] = intensities["0"]
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
    description = {"channel_names": {"0": "CT", "1": "T2"}, "labels": labels}
    write_results("residual", plans, description | {"regions_class_order": [1, 2]}, [0, 2])


def plain_in_the_old_format(plans: Json) -> None:
    """Turns the scan first, and does not mirror."""
    small = plans["configurations"]["2d"]
    del small["architecture"]
    small |= {
        "patch_size": [16, 12],
        "spacing": [1.2, 0.8],
        "normalization_schemes": ["ZScoreNormalization", "RescaleTo01Normalization"],
        "use_mask_for_norm": [False, False],
        "UNet_class_name": "PlainConvUNet",
        "UNet_base_num_features": 3,
        "unet_max_num_features": 7,
        "conv_kernel_sizes": [[3, 3]] * 3,
        "pool_op_kernel_sizes": [[1, 1], [2, 2], [2, 1]],
        "n_conv_per_stage_encoder": [2, 1, 2],
        "n_conv_per_stage_decoder": [2, 2],
        "num_pool_per_axis": [2, 1],
    }
    plans |= {"configurations": {"small": small}, "image_reader_writer": "NibabelIOWithReorient"}
    labels = {"background": 0, "rim": 1, "core": 2}
    write_results("plain", plans, {"channel_names": {"0": "T1", "1": "T2"}, "labels": labels}, [])


def main() -> None:
    for case, size in (("atlas_like", "M"), ("crossmoda_like", "L"), ("ct_liver_like", "XL")):
        write_json(OUT / "plans" / f"{case}.residual.json", plan_residual(case, size))
    write_scans()
    residual_with_regions(read_fixture("atlas_like.residual"))
    plain_in_the_old_format(read_fixture("prostate_like.plans"))


if __name__ == "__main__":
    main()
