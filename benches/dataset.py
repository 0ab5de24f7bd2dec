"""Time `inspect` and preparation on phantoms of ATLAS's size, and on a tenth of them.

Preparation is `train` up to its first step: every case is surveyed and then prepared into an empty
store. Memory is the peak of the largest process. Linux only.
"""

import argparse
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

STUDY = """name = "size"
[data]
path = "{data}"
[split]
run = [0]
[[model]]
architecture = "unet-2d"
"""


def usage(process: int) -> tuple[float, float]:
    """The CPU seconds of a process and its children, and the peak MiB of the largest."""
    folder = Path(f"/proc/{process}")
    ticks = (folder / "stat").read_text().rpartition(")")[2].split()[11:13]
    peak = (folder / "status").read_text().partition("VmHWM:")[2].split()[0]
    seconds, memory = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), int(peak) / 1024
    for children in folder.glob("task/*/children"):
        for child_seconds, child_memory in map(usage, map(int, children.read_text().split())):
            seconds, memory = seconds + child_seconds, max(memory, child_memory)
    return seconds, memory


def inspect(willis: str, data: Path) -> tuple[float, float, float]:
    """Seconds on the clock and of the CPU, and peak MiB."""
    command = ["/usr/bin/time", "--format=%e %U %S %M", willis, "inspect", str(data)]
    result = subprocess.run(command, check=True, capture_output=True, text=True)
    seconds, user, system, kibibytes = map(float, result.stderr.split()[-4:])
    return seconds, user + system, kibibytes / 1024


def prepare(willis: str, data: Path, cases: int, scratch: Path) -> tuple[float, float, float]:
    """The same, until the store holds every case."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        study, store = Path(folder) / "study.toml", Path(folder) / "store"
        study.write_text(STUDY.format(data=data))
        command = [willis, "train", str(study), "--store", str(store), "--device", "cpu"]
        start, environment = time.monotonic(), os.environ | {"TMPDIR": folder}
        with subprocess.Popen(command, env=environment, start_new_session=True) as train:
            while len(list(store.glob("prepared/*.json"))) < cases:
                if train.poll() is not None:
                    raise SystemExit("train ended early")
                time.sleep(0.05)
            figures = (time.monotonic() - start, *usage(train.pid))
            os.killpg(train.pid, signal.SIGKILL)
        return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the phantoms, which are kept, and the store")
    parser.add_argument("--willis", default="target/release/willis", help="the binary")
    parser.add_argument("--cases", type=int, default=655)
    args = parser.parse_args()
    for cases in (round(args.cases / 10), args.cases):
        data = args.folder.resolve() / f"atlas-{cases}"
        if not data.exists():
            command = [args.willis, "phantom", str(data), "--layout", "atlas"]
            subprocess.run([*command, "--shape", "197x233x189", "--cases", str(cases)], check=True)
        measured = {
            "inspect": inspect(args.willis, data),
            "preparation": prepare(args.willis, data, cases, args.folder),
        }
        for job, (seconds, cpu, memory) in measured.items():
            print(f"{job}, {cases} cases: {seconds:.1f} s, {cpu:.1f} s of CPU, {memory:.0f} MiB")


if __name__ == "__main__":
    main()
