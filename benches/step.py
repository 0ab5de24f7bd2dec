"""Time Willis's training step and PyTorch's in turn, on the same cores, and print a table."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

BASELINE = Path(__file__).resolve().parent / "baseline" / "bench.py"


def measure(command: list[str]) -> tuple[float, float]:
    """A step's median milliseconds, and the process's peak MiB."""
    result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return result["median_step_ms"], result["peak_memory_mib"]


def compare(args: argparse.Namespace, job: str) -> str:
    model, batch, size = job.split(":")
    common = ["--model", model, "--batch", batch, "--size", size, "--device", args.device]
    common += ["--threads", args.threads, "--steps", args.steps]
    commands = (
        [args.willis, "bench", "step", "--json", *common],
        [sys.executable, str(BASELINE), "--mode", args.mode, *common],
    )
    rounds = [[measure(command) for command in commands] for _ in range(args.rounds)]
    (ours, our_memory), (theirs, their_memory) = (
        map(statistics.median, zip(*side)) for side in zip(*rounds)
    )
    return (
        f"| `{model}` | {batch}x{size} | {ours:.0f} | {theirs:.0f} | {theirs / ours:.2f} "
        f"| {our_memory:.0f} | {their_memory:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", metavar="MODEL:BATCH:SIZE", help="as unet-2d:4:224x224")
    parser.add_argument("--willis", default="target/release/willis", help="the binary")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--mode", default="eager-f32", help="PyTorch's")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--steps", default="10", help="timed steps in each round")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("| Network | Batch | Willis, ms | PyTorch, ms | Ratio | Willis, MiB | PyTorch, MiB |")
    print("|---|---|---|---|---|---|---|")
    for job in args.jobs:
        print(compare(args, job), flush=True)


if __name__ == "__main__":
    main()
