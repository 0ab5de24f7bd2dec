"""Time the planning and preparing of a dataset, and one prediction, in Willis and in nnunetv2.

Both start from a new process. Willis's preparation is `train` until its store holds every case.
Both predict with the same results folder of nnU-Net's.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from dataset import prepare
from nnunet import DATASET, lay_out_for_peer, plan_and_preprocess


def seconds(*command: object) -> float:
    start = time.monotonic()
    subprocess.run([str(part) for part in command], check=True, stdout=2)
    return time.monotonic() - start


def one_round(args: argparse.Namespace, work: Path) -> dict[str, tuple[float, float]]:
    """Willis's seconds and nnU-Net's."""
    lay_out_for_peer(args.data, work)
    scans = sorted((work / "raw" / DATASET / "imagesTr").glob("*_0000.nii.gz"))
    (work / "one").mkdir()
    shutil.copy(scans[0], work / "one")
    theirs = ["nnUNetv2_predict_from_modelfolder", "-i", work / "one", "-o", work / "theirs"]
    theirs += ["-m", args.model, "-f", 0, "-device", "cpu", "-npp", 1, "-nps", 1]
    ours = [args.willis, "predict", "--model", args.model, "--out", work / "ours", work / "one"]
    return {
        f"planning and preparing {len(scans)} cases": (
            prepare(args.willis, args.data, len(scans), work)[0],
            seconds(*plan_and_preprocess("2d", args.threads)),
        ),
        "predicting one scan": (seconds(*ours, "--device", "cpu"), seconds(*theirs)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve(), help="one channel only")
    parser.add_argument("model", type=Path, help="nnU-Net's results folder for it, with fold 0")
    parser.add_argument("--willis", default="target/release/willis", help="the binary")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    # Willis takes the cores that it may use; nnU-Net would count all of the machine's.
    args.threads = len(os.sched_getaffinity(0))
    os.environ["nnUNet_def_n_proc"] = str(args.threads)
    rounds = []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as work:
            rounds.append(one_round(args, Path(work)))
    print("| Work | Willis, s | nnunetv2, s | Ratio |\n|---|---|---|---|")
    for name in rounds[0]:
        ours, theirs = map(statistics.median, zip(*(own[name] for own in rounds)))
        print(f"| {name} | {ours:.2f} | {theirs:.1f} | {theirs / ours:.1f} |")


if __name__ == "__main__":
    main()
