"""Time what a real `train` adds to the bare step: loading, start-up, checkpoints and the report.

The model is `unet-2d` under `slices`, with one worker, on phantoms. Its rate counts all the time
from the end of the first step to that of the last, with the quick validations on the way.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

STUDY = """name = "{name}"
data.path = "data"
split = {{ folds = 5, run = [0] }}
[[model]]
architecture = "unet-2d"
recipe = "slices"
deep_supervision = false
batch = {batch}
size = [{size}]
steps = {steps}
checkpoint_every = {every}
"""


def compare(willis: str, job: str, work: Path) -> str:
    def run(*arguments: object) -> Any:
        command = [willis, *map(str, arguments), "--json"]
        return json.loads(subprocess.check_output(command, cwd=work))

    def train(name: str, every: int) -> tuple[float, float]:
        """The seconds until the end of its first step, and those of the others."""
        keys = {"batch": batch, "size": size.replace("x", ", "), "steps": steps, "every": every}
        (work / f"{name}.toml").write_text(STUDY.format(name=name, **keys))
        launched, result = time.time(), run("train", f"{name}.toml", "--store=store", device)
        first, last = result["runs"][0]["generations"][0]["times"]
        return first - launched, last - first

    (batch, size, steps), device = job.split(":"), "--device=cpu"
    if int(steps) < 10:
        raise SystemExit(f"{job} needs at least 10 steps")
    run("phantom", "data", "--cases=10")
    bench = ["bench", "step", "--model=unet-2d", f"--batch={batch}", f"--size={size}", device]
    bare = run(*bench)["samples_per_s"]
    start_up, plain = train("plain", int(steps))
    every = int(steps) // 10
    checkpoint = (train("saving", every)[1] - plain) / ((int(steps) - 1) // every)
    start = time.monotonic()
    run("report", "plain", "--store=store", "--out=report")
    rate, report = int(batch) * (int(steps) - 1) / plain, time.monotonic() - start
    return (
        f"| {batch}x{size} | {steps} | {bare:.1f} | {rate:.1f} | {rate / bare:.0%} "
        f"| {start_up:.2f} | {checkpoint:.2f} | {report:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", metavar="BATCH:SIZE:STEPS", help="as 24:64x64:200")
    parser.add_argument("--willis", default="target/release/willis", help="the binary")
    args = parser.parse_args()
    columns = ["Batch", "Steps", "`bench step`, samples/s", "`train`, samples/s", "Share"]
    columns += ["To the first update, s", "A checkpoint, s", "`report`, s"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for job in args.jobs:
        with tempfile.TemporaryDirectory() as work:
            print(compare(str(Path(args.willis).resolve()), job, Path(work)), flush=True)


if __name__ == "__main__":
    main()
