"""Willis and the servers around it, each a process on loopback that ends with its test."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

from support import Case, eventually, run

SECRET = "a secret that only the tests know"
TINY = "architecture = 'unet-2d'\nrecipe = 'slices'\nwidth = 4\nsize = [16, 16]\nbatch = 6"
ENDLESS = "steps = 100_000_000"
# Never through a proxy of the environment.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))

Process = subprocess.Popen[bytes]


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def fetch(url: str, token: str = "", body: object = None) -> str:
    """With a body, it is a POST."""
    headers = {"Content-Type": "application/json"}
    if token:
        headers["Authorization"] = f"Bearer {token}"
    data = None if body is None else json.dumps(body).encode()
    with OPENER.open(urllib.request.Request(url, data, headers), timeout=60) as answer:
        return str(answer.read().decode())


def fetch_json(url: str, token: str = "", body: object = None) -> Any:
    return json.loads(fetch(url, token, body))


def answers(url: str) -> bool:
    try:
        fetch(url)
    except (urllib.error.URLError, ConnectionError):
        return False
    return True


def kill(process: Process) -> None:
    """With its children."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Lab(Case):
    def setUp(self) -> None:
        super().setUp()
        self.http, self.grpc = free_address(), free_address()
        self.store = self.folder / "store"
        self.token = self.token_for("submitter")

    def token_for(self, role: str) -> str:
        flags = [f"--role={role}", "--user=lab"]
        return run("willis", "token", "create", *flags, WILLIS_SECRET=SECRET).strip()

    def write_data(self, cases: int = 6, shape: str = "20x24x16") -> None:
        run("willis", "phantom", self.folder / "data", f"--cases={cases}", f"--shape={shape}")

    def write(self, name: str, models: dict[str, str], split: str = "folds = 3, run = [0]") -> Path:
        """A study of models with these names and keys."""
        path = self.folder / f"{name}.toml"
        tables = "".join(f"[[model]]\nname = '{own}'\n{keys}\n" for own, keys in models.items())
        path.write_text(f"name = '{name}'\ndata.path = 'data'\nsplit = {{ {split} }}\n{tables}")
        return path

    def start(self, log: str, *command: str | Path, **environment: str) -> Process:
        inherited = {key: own for key, own in os.environ.items() if not key.startswith("MLFLOW_")}
        with (self.folder / f"{log}.log").open("w") as file:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=inherited | {"CUDA_VISIBLE_DEVICES": ""} | environment,
                cwd=self.folder,
                start_new_session=True,
            )
        self.addCleanup(kill, process)
        return process

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text()

    def coordinator(self, *flags: str) -> Process:
        places = [f"--store={self.store}", f"--data-root={self.folder / 'data'}"]
        addresses = [f"--listen={self.grpc}", f"--http={self.http}"]
        command = ["willis", "coordinator", *places, *addresses, *flags]
        process = self.start("coordinator", *command, WILLIS_SECRET=SECRET)
        eventually("the coordinator answers", lambda: answers(f"http://{self.http}/healthz"))
        return process

    def worker(self, name: str) -> Process:
        flags = [f"--coordinator={self.grpc}", f"--name={name}", "--threads=1"]
        return self.start(
            "worker", "willis", "worker", *flags, WILLIS_TOKEN=self.token_for("worker")
        )

    def client(self, *arguments: str | Path) -> str:
        return run("willis", *arguments, WILLIS_COORDINATOR=self.grpc, WILLIS_TOKEN=self.token)

    def train(self, study: Path, *flags: str) -> tuple[Process, str]:
        """Also returns its link."""
        command = [f"--store={self.store}", "--threads=1", *flags]
        process = self.start("train", "willis", "train", study, *command, TMPDIR=str(self.folder))
        named = eventually(
            "it names a link's file", lambda: re.search(r"link in (\S+)\n", self.log("train"))
        )
        self.assertNotIn("code=", self.log("train"))
        self.assertEqual(Path(named[1]).stat().st_mode & 0o077, 0)
        return process, Path(named[1]).read_text().strip()

    def api(self, path: str) -> Any:
        return fetch_json(f"http://{self.http}/api/v1/{path}", self.token)
