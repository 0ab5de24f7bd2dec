"""Time Willis's step and PyTorch's in turn, on the same cores, and print a table."""

import argparse
import json
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE
from typing import Any

BASELINE = Path(__file__).resolve().parent / "baseline" / "bench.py"


def run(command: list[str]) -> Any:
    return json.loads(subprocess.run(command, check=True, stdout=PIPE).stdout)


def one_round(commands: list[list[str]]) -> list[Any]:
    """The peers compile first and then wait, so that the timings follow each other closely."""
    ours, *theirs = commands
    with ExitStack() as stack:
        peers = []
        for command in theirs:
            peer = stack.enter_context(subprocess.Popen(command, stdin=PIPE, stdout=PIPE))
            stack.callback(peer.kill)
            if not (peer.stdout and peer.stdout.readline()):
                raise subprocess.CalledProcessError(peer.wait(), command)
            peers.append(peer)
        return [run(ours), *(json.loads(peer.communicate(b"\n")[0]) for peer in peers)]


def compare(args: argparse.Namespace, job: str) -> str:
    model, batch, size = job.split(":")
    common = ["--model", model, "--batch", batch, "--size", size, "--device", args.device]
    common += ["--threads", args.threads, "--steps", args.steps, *["--infer"] * args.infer]
    commands = [[args.willis, "bench", "step", "--json", *common]]
    peer = [sys.executable, str(BASELINE), "--wait", "--warmup", "2", *common]
    commands += [[*peer, "--mode", mode] for mode in args.modes]
    rounds = [one_round(commands) for _ in range(args.rounds)]
    (ours, *theirs), memory = (
        [statistics.median(result[key] for result in side) for side in zip(*rounds)]
        for key in ("median_step_ms", "peak_memory_mib")
    )
    times = " | ".join(f"{own:.0f}" for own in [ours, *theirs])
    gflop_per_s = 1e3 * rounds[0][1]["gflop_per_step"] / ours
    return (
        f"| `{model}` | {batch}x{size} | {times} | {min(theirs) / ours:.2f} "
        f"| {gflop_per_s:.0f} | {memory[0]:.0f} | {memory[1]:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", metavar="MODEL:BATCH:SIZE", help="as unet-2d:4:224x224")
    parser.add_argument("--willis", default="target/release/willis", help="the binary")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--mode",
        dest="modes",
        type=lambda text: text.split(","),
        default="eager-f32",
        help="PyTorch's, joined by commas. The ratio is to the fastest; memory is the first's",
    )
    parser.add_argument("--infer", action="store_true", help="time the forward pass only")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--steps", default="10", help="timed steps in each round")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.device == "cpu":
        peak = run([args.willis, "bench", "peak", "--json", "--threads", args.threads])
        print(f"The peak of these cores is {peak['gflop_per_s']:.0f} GFLOP/s.\n")
    columns = ["Network", "Batch", "Willis, ms", *(f"`{mode}`, ms" for mode in args.modes)]
    columns += ["Ratio", "Willis, GFLOP/s", "Willis, MiB", "PyTorch, MiB"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for job in args.jobs:
        print(compare(args, job), flush=True)


if __name__ == "__main__":
    main()
