"""Time Willis's ring and PyTorch's gloo in turn, on loopback, and print a table."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

BASELINE = Path(__file__).resolve().parent / "baseline" / "allreduce.py"


def run(command: list[str]) -> Any:
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--willis", default="target/release/willis", help="the binary")
    parser.add_argument("--workers", default="2")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
    ours = [args.willis, "bench", "all-reduce", "--json", "--workers", args.workers]
    times: dict[int, list[tuple[float, float]]] = {}
    for _ in range(args.rounds):
        for theirs in run([*torchrun, "--nproc-per-node", args.workers, str(BASELINE)])["results"]:
            own = run([*ours, "--megabytes", str(theirs["mb"])])
            times.setdefault(theirs["mb"], []).append((own["median_ms"], theirs["median_ms"]))
    print("| MiB | Willis, ms | gloo, ms | Ratio |")
    print("|---|---|---|---|")
    for megabytes, rounds in times.items():
        willis, gloo = map(statistics.median, zip(*rounds))
        print(f"| {megabytes} | {willis:.2f} | {gloo:.2f} | {gloo / willis:.2f} |")


if __name__ == "__main__":
    main()
