"""Run one job from raw files to scores in Willis and in nnunetv2, in turn, and print a table.

The job is fold 0 of a dataset in nnU-Net's raw layout, or of a Decathlon task. Both programs plan
for themselves, take the same steps of the same batch, and are scored by `willis score`.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

DATASET = "Dataset001_Bench"
STEPS_PER_EPOCH = 50
ARCHITECTURES = {"2d": "unet-2d", "3d_fullres": "unet-3d"}


def train_peer(work: Path, configuration: str, batch: int, steps: int, threads: int) -> None:
    """What `nnUNetv2_train` does, with a shorter schedule and hardly any validation on the way."""
    import torch
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    torch.set_num_threads(threads)
    prepared = work / "preprocessed" / DATASET
    plans = json.loads((prepared / "nnUNetPlans.json").read_text())
    plans["configurations"][configuration]["batch_size"] = batch
    plans["continue_training"] = False
    description = json.loads((prepared / "dataset.json").read_text())
    trainer = nnUNetTrainer(plans, configuration, 0, description, torch.device("cpu"))
    trainer.num_epochs = steps // STEPS_PER_EPOCH
    trainer.num_iterations_per_epoch = STEPS_PER_EPOCH
    trainer.num_val_iterations_per_epoch = 1
    trainer.run_training()
    trainer.perform_actual_validation(False)


def plan_and_preprocess(configuration: str, processes: int) -> list[str]:
    command = ["nnUNetv2_plan_and_preprocess", "-d", "1", "-c", configuration]
    return [*command, "-np", str(processes), "-npfp", str(processes)]


def run_peer(args: argparse.Namespace, work: Path, _seed: int) -> Path:
    """nnU-Net cannot be seeded, so each round is a new draw."""
    arguments = (work, args.configuration, args.batch, args.steps, args.threads)
    subprocess.run(plan_and_preprocess(args.configuration, args.threads), check=True, stdout=2)
    training = multiprocessing.get_context("spawn").Process(target=train_peer, args=arguments)
    training.start()
    training.join()
    if training.exitcode:
        raise SystemExit("nnU-Net failed")
    results = work / "results" / DATASET / f"nnUNetTrainer__nnUNetPlans__{args.configuration}"
    return results / "fold_0" / "validation"


def run_willis(args: argparse.Namespace, work: Path, seed: int) -> Path:
    """Both programs draw the same folds from the same case names."""
    study = work / "study.toml"
    study.write_text(
        f"name = 'bench'\n[data]\npath = {json.dumps(str(args.data))}\n[split]\nrun = [0]\n"
        f"[[model]]\narchitecture = '{ARCHITECTURES[args.configuration]}'\n"
        f"batch = {args.batch}\nsteps = {args.steps}\nseeds = [{seed}]\n"
    )
    command = [args.willis, "train", str(study), "--store", str(work / "store"), "--json"]
    command += ["--device", "cpu", "--threads", str(args.threads)]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return Path(report["runs"][0]["predictions"])


def lay_out_for_peer(data: Path, work: Path) -> None:
    """Not timed: nnU-Net needs a Decathlon task converted, which Willis reads as it is."""
    for name in ("raw", "preprocessed", "results"):
        (work / name).mkdir()
        os.environ[f"nnUNet_{name}"] = str(work / name)
    raw = work / "raw" / DATASET
    description = json.loads((data / "dataset.json").read_text())
    if "channel_names" in description:
        raw.symlink_to(data)
        return
    for name in ("imagesTr", "labelsTr"):
        (raw / name).mkdir(parents=True)
    for pair in description["training"]:
        case = Path(pair["image"]).name.removesuffix(".nii.gz")
        shutil.copy(data / pair["image"], raw / "imagesTr" / f"{case}_0000.nii.gz")
        shutil.copy(data / pair["label"], raw / "labelsTr" / f"{case}.nii.gz")
    converted = {
        "channel_names": description["modality"],
        "labels": {name: int(value) for value, name in description["labels"].items()},
        "numTraining": len(description["training"]),
        "file_ending": ".nii.gz",
    }
    (raw / "dataset.json").write_text(json.dumps(converted))


def score(args: argparse.Namespace, predictions: Path) -> tuple[float, float]:
    """Volume Dice and lesion F1, as means over cases and labels."""
    command = [args.willis, "score", "--json", "--only-predicted"]
    command += ["--truth", str(args.data), "--prediction", str(predictions)]
    scores = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    labels = [label for case in scores["cases"].values() for label in case["labels"].values()]
    return (
        statistics.mean(label["dice"] for label in labels),
        statistics.mean(label["lesion_f1"] for label in labels),
    )


def main() -> None:
    programs = {"willis": run_willis, "nnunetv2": run_peer}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve(), help="one channel only")
    parser.add_argument("--configuration", choices=ARCHITECTURES, default="2d")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True, help=f"in {STEPS_PER_EPOCH}s")
    parser.add_argument("--rounds", type=int, default=1, help="each has its own seed")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", choices=programs, help="run just this program")
    parser.add_argument("--willis", default="target/release/willis", help="the binary")
    parser.add_argument("--work", help="where the results are left [default: a temporary folder]")
    args = parser.parse_args()
    rows = ["| Program | Round | Seconds | Dice | Lesion F1 |", "|---|---|---|---|---|"]
    for seed in range(1, args.rounds + 1):
        for name in [args.only] if args.only else programs:
            work = Path(tempfile.mkdtemp(prefix=f"{name}-{seed}-", dir=args.work))
            if name == "nnunetv2":
                lay_out_for_peer(args.data, work)
            start = time.monotonic()
            predictions = programs[name](args, work, seed)
            seconds = time.monotonic() - start
            dice, lesion_f1 = score(args, predictions)
            rows.append(f"| {name} | {seed} | {seconds:.0f} | {dice:.4f} | {lesion_f1:.4f} |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
