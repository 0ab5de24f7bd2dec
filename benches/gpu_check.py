#!/usr/bin/env python3
"""Check and time a prebuilt Willis on one GPU, beside PyTorch. Needs no Rust and no network.

Run it again until it exits with 0 or 1. It exits with 3 while steps are left, and keeps every result
in OUT/results.json as it goes. Checks and compilations run side by side; whatever is timed has the
machine to itself.
"""

import argparse
import json
import lzma
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

BASELINE = Path(__file__).resolve().parent / "baseline" / "bench.py"
UNFINISHED = 3
# The papers' batches and sizes, and those of a rehearsal.
JOBS = {
    "unet-2d": ("24:224x224", "2:64x64"),
    "d-lka": ("24:224x224", "2:224x224"),
    "unet-3d": ("2:128x128x64", "1:64x64x64"),
    "dae-former": ("24:224x224", "1:224x224"),
    "fct": ("24:224x224", "1:64x64"),
    "lka": ("24:224x224", "2:224x224"),
    "cats-v2": ("2:128x128x64", "1:64x64x64"),
}
GANG_STUDY = """name = "gang"
data.path = "data"
split = { folds = 3, run = [0] }
[[model]]
architecture = "unet-2d"
recipe = "slices"
width = 8
size = [64, 64]
batch = 8
steps = 200
min_workers = 2
"""


class Runner:
    """Runs commands until a deadline, with their stderr in a log."""

    def __init__(self, deadline: float, log: Path) -> None:
        self.deadline, self.log, self.processes = deadline, log, ExitStack()

    def start(self, *command: object, **variables: str) -> subprocess.Popen[bytes]:
        """It runs until `processes` is closed, at the latest."""
        with self.log.open("ab") as log:
            process = subprocess.Popen(
                [str(part) for part in command],
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
        self.processes.callback(end, process)
        return process

    def await_output(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        if not select.select([process.stdout], [], [], max(0, self.deadline - time.monotonic()))[0]:
            raise subprocess.TimeoutExpired(process.args, 0)

    def finish(self, process: subprocess.Popen[bytes]) -> Any:
        output, _ = process.communicate(b"\n", timeout=self.deadline - time.monotonic())
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args, output)
        return json.loads(output.removeprefix(b"ready\n"))

    def json(self, *command: object, **variables: str) -> Any:
        return self.finish(self.start(*command, **variables))


# It returns its result, or a function that has to run alone and returns that.
Step = Callable[[Runner], Any]


def end(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def learnt(result: Any) -> Any:
    run = result["runs"][0]
    dice = run["dataset"]["1"]["volume_dice"]
    if dice < 0.7:
        raise ValueError(f"its Dice is only {dice}")
    return {"volume_dice": dice, "generations": run["generations"]}


def two_workers(willis: Path, device: str, link: str, runner: Runner) -> Any:
    """On the one device, over "ring" or "NCCL". A rehearsal has only the ring."""
    logged = runner.log.stat().st_size if runner.log.exists() else 0
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = {"WILLIS_SECRET": secrets.token_hex(), "WILLIS_COORDINATOR": address}
    with tempfile.TemporaryDirectory() as folder, runner.processes:
        lab = Path(folder)
        runner.json(willis, "phantom", lab / "data", "--cases", 12, "--json")
        (lab / "gang.toml").write_text(GANG_STUDY)
        serve = ["coordinator", "--store", lab / "store", "--data-root", lab / "data"]
        runner.start(willis, *serve, "--listen", address, **shared)
        create = [willis, "token", "create", "--json", "--user", "check", "--role"]
        worker, admin = (
            runner.json(*create, role, **shared)["token"] for role in ("worker", "admin")
        )
        for name in "ab":
            work = ["worker", "--name", name, "--device", device, "--threads", 1]
            # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
            apart = {"NCCL_HOSTID": name, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
            own = apart | {"NCCL_DEBUG": "WARN"} if link == "NCCL" else {"WILLIS_NO_NCCL": "1"}
            runner.start(willis, *work, WILLIS_TOKEN=worker, **own, **shared)
        time.sleep(2)
        submit = ["submit", lab / "gang.toml", "--wait", "--json"]
        result = learnt(runner.json(willis, *submit, WILLIS_TOKEN=admin, **shared))
    used = "NCCL" if b"summed by NCCL" in runner.log.read_bytes()[logged:] else "ring"
    if device == "cuda" and used != link:
        raise ValueError(f"it learnt, but over {used}; see {runner.log.name}")
    return result | {"link": used}


def time_willis(command: list[object], cache: Path, runner: Runner) -> Callable[[], Any]:
    """A first run compiles its kernels."""
    run = partial(runner.json, *command, XDG_CACHE_HOME=str(cache))
    run()
    return run


def time_pytorch(mode: str, job: list[object], runner: Runner) -> Callable[[], Any]:
    process = runner.start(sys.executable, BASELINE, "--wait", "--mode", mode, *job)
    runner.await_output(process)
    return partial(runner.finish, process)


def waves(willis: Path, device: str, kernels: Path) -> list[dict[str, Step]]:
    """Steps by their names, in order of importance. Compiling takes minutes, so it comes last."""
    on, is_rehearsal = ["--device", device], device == "cpu"
    # Most processors only emulate bf16, at a tenth of the speed.
    eager, compiled = (
        f"{own}-{'f32' if is_rehearsal else 'bf16'}" for own in ("eager", "compiled")
    )
    first: dict[str, Step] = {}
    last: dict[str, Step] = {}

    def doctor(model: str, runner: Runner) -> Any:
        return runner.json(willis, "doctor", "--json", "--model", model, *on)

    first |= {f"doctor {model}": partial(doctor, model) for model in JOBS}
    first["demo"] = lambda runner: learnt(runner.json(willis, "demo", "--json", *on))
    for model, jobs in JOBS.items():
        batch, size = jobs[is_rehearsal].split(":")
        count = 1 if is_rehearsal else 20
        job = ["--model", model, "--batch", batch, "--size", size, "--steps", count, *on]
        bench = [willis, "bench", "step", "--json", *job]
        first[f"{model} willis"] = partial(time_willis, bench, kernels / model)
        first[f"{model} {eager}"] = partial(time_pytorch, eager, job)
        if not is_rehearsal or model == "unet-2d":
            last[f"{model} {compiled}"] = partial(time_pytorch, compiled, job)
    gangs: dict[str, Step] = {
        f"two workers over {link}": partial(two_workers, willis, device, link)
        for link in ("ring", "NCCL")
    }
    return [first, gangs, last]


def attempt(work: Callable[[], Any], runner: Runner) -> Any:
    """None if the time is up."""
    try:
        return work()
    except subprocess.TimeoutExpired:
        runner.processes.close()
        return None
    except subprocess.CalledProcessError as error:
        return {"failure": f"see {runner.log.name}", "output": error.output.decode()}
    except ValueError as error:
        return {"failure": str(error)}


def run_wave(
    wave: dict[str, Step], args: argparse.Namespace, deadline: float
) -> Iterator[tuple[str, Any]]:
    """Each step's result, or None; those that held up others come first."""
    runners = {name: Runner(deadline, args.out / f"{name.replace(' ', '-')}.log") for name in wave}

    def begin(name: str) -> Any:
        return attempt(partial(wave[name], runners[name]), runners[name])

    with ThreadPoolExecutor(args.jobs) as pool, ExitStack() as stack:
        for runner in runners.values():
            stack.enter_context(runner.processes)
        alone: dict[str, Callable[[], Any]] = {}
        for name, outcome in zip(wave, pool.map(begin, wave)):
            if callable(outcome):
                alone[name] = outcome
            elif outcome and "failure" in outcome:  # Beside the others it may have lacked memory.
                alone[name] = partial(begin, name)
            else:
                yield name, outcome
        for name, outcome in alone.items():
            while callable(outcome):
                outcome = attempt(outcome, runners[name])
            yield name, outcome


def unpack(binary: Path, folder: Path) -> Path:
    if binary.suffix != ".xz":
        return binary.resolve()
    willis = folder / "willis"
    willis.write_bytes(lzma.decompress(binary.read_bytes()))
    willis.chmod(0o755)
    return willis


def borrow_toolkit(folder: Path) -> None:
    """Takes NCCL from PyTorch's packages; without a CUDA toolkit, also NVRTC and its headers."""
    packages = Path(sysconfig.get_path("purelib"))
    nccl = next(packages.glob("nvidia/*/lib/libnccl.so.2"), None)
    links = {"lib/libnccl.so": nccl} if nccl else {}
    if "CUDA_PATH" not in os.environ and not Path("/usr/local/cuda/include/mma.h").exists():
        os.environ["CUDA_PATH"] = str(folder)
        # Triton has the headers that NVRTC's own package lacks.
        for pattern in "triton/*/nvidia/include/*", "nvidia/cu*/include/*":
            links |= {f"include/{path.name}": path for path in packages.glob(pattern)}
        for path in packages.glob("nvidia/*/lib/libnvrtc*.so.*"):
            links[f"lib/{path.name}"] = links[f"lib/{path.name.split('.so')[0]}.so"] = path
    for name, path in links.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(path)
    libraries = [str(folder / "lib"), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    os.environ["LD_LIBRARY_PATH"] = ":".join(libraries)


def summarise(results: dict[str, Any]) -> None:
    for name, result in results.items():
        ours = results.get(f"{name.split()[0]} willis", {}).get("samples_per_s")
        line = result.get("failure", "ok")
        if speed := result.get("samples_per_s"):
            line = f"{speed:.1f} samples/s" + " without graphs" * (result.get("graphs") is False)
            line += (
                f"; Willis is {ours / speed:.2f} times as fast" * ("mode" in result) if ours else ""
            )
        print(f"{name}: {line}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("willis", type=Path, help="the binary, or that packed with xz")
    parser.add_argument("out", type=Path, help="a folder for the results and logs")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    parser.add_argument("--seconds", type=float, default=520, help="the most for one invocation")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="steps side by side")
    args = parser.parse_args()
    deadline, record = time.monotonic() + args.seconds, args.out / "results.json"
    args.out.mkdir(parents=True, exist_ok=True)
    results = json.loads(record.read_text()) if record.exists() else {}

    def keep(name: str, result: Any) -> None:
        results[name] = result
        record.with_suffix(".new").write_text(json.dumps(results, indent=1))
        record.with_suffix(".new").replace(record)

    with tempfile.TemporaryDirectory() as scratch:
        borrow_toolkit(Path(scratch))
        plan = waves(
            unpack(args.willis, Path(scratch)), args.device, args.out.resolve() / "kernels"
        )
        due = [name for wave in plan for name in wave if name not in results]
        late = []
        for wave in plan:
            rest = {name: step for name, step in wave.items() if name in due}
            for name, result in run_wave(rest, args, deadline):
                if result is None:
                    late.append(name)
                else:
                    keep(name, result)
    if due and len(late) == len(due):
        keep(late[0], {"failure": f"it takes longer than {args.seconds:.0f} s"})
    summarise(results)
    if left := len(set(late) - results.keys()):
        print(f"{left} steps are left; run the same command again")
        sys.exit(UNFINISHED)
    sys.exit(any("failure" in result for result in results.values()))


if __name__ == "__main__":
    main()
