"""Time the JSON API of a coordinator on loopback, for a finished study of tiny models on phantoms.

A time is that of the first request, and the median of the later ones.
"""

import argparse
import json
import os
import secrets
import socket
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

REQUESTS = 30
ROUTES = {
    "cluster": "cluster",
    "study": "studies/timed",
    "comparison": "studies/timed/comparison",
    "run": "studies/timed/runs/model-0/0/1",
    "cases": "studies/timed/cases",
}
STUDY = 'name = "timed"\ndata.path = "data"\nsplit.folds = 5\n'
MODEL = """[[model]]
name = "model-{number}"
architecture = "unet-2d"
recipe = "slices"
width = 4
size = [16, 16]
batch = 6
steps = 200
seeds = [1]
"""


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def milliseconds(connection: HTTPConnection, route: str, token: str) -> float:
    start = time.perf_counter()
    connection.request("GET", f"/api/v1/{route}", headers={"Authorization": f"Bearer {token}"})
    answer = connection.getresponse()
    body = answer.read()
    if answer.status != 200:
        raise SystemExit(f"{route}: {body.decode()}")
    return 1e3 * (time.perf_counter() - start)


def measure(willis: str, job: str, work: Path, servers: ExitStack) -> str:
    (cases, models), grpc, http = job.split(":"), free_address(), free_address()
    inherited = {key: own for key, own in os.environ.items() if not key.startswith("MLFLOW_")}
    shared = inherited | {"WILLIS_SECRET": secrets.token_hex(), "WILLIS_COORDINATOR": grpc}

    def run(*arguments: str, token: str = "") -> Any:
        command, variables = [willis, *arguments, "--json"], shared | {"WILLIS_TOKEN": token}
        return json.loads(subprocess.check_output(command, cwd=work, env=variables))

    def start(*arguments: str, token: str = "") -> None:
        variables = shared | {"WILLIS_TOKEN": token}
        process = subprocess.Popen(
            [willis, *arguments], cwd=work, env=variables, stderr=subprocess.DEVNULL
        )
        servers.callback(servers.enter_context(process).kill)

    run("phantom", "data", f"--cases={cases}", "--shape=20x24x16")
    tables = (MODEL.format(number=number) for number in range(int(models)))
    (work / "timed.toml").write_text(STUDY + "".join(tables))
    start("coordinator", "--store=store", "--data-root=data", f"--listen={grpc}", f"--http={http}")
    time.sleep(1)
    worker, admin = (
        run("token", "create", "--user=bench", f"--role={role}")["token"]
        for role in ("worker", "admin")
    )
    start("worker", "--device=cpu", "--threads=1", token=worker)
    run("submit", "timed.toml", "--wait", token=admin)
    connection, cells = HTTPConnection(http), []
    for route in ROUTES.values():
        first, *later = (milliseconds(connection, route, admin) for _ in range(REQUESTS))
        cells.append(f"{first:.1f}, {statistics.median(later):.1f}")
    return f"| {cases} | {5 * int(models)} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", metavar="CASES:MODELS", help="as 250:20")
    parser.add_argument("--willis", default="target/release/willis", help="the binary")
    args = parser.parse_args()
    columns = ["Cases", "Runs", *(f"{name}, ms" for name in ROUTES)]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for job in args.jobs:
        with tempfile.TemporaryDirectory() as work, ExitStack() as servers:
            print(measure(str(Path(args.willis).resolve()), job, Path(work), servers), flush=True)


if __name__ == "__main__":
    main()
