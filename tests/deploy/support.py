"""Commands, waiting, and the bucket of `.ci/with-s3`."""

import json
import os
import re
import subprocess
import tempfile
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/willis"
# Only a test that fails waits this long.
PATIENCE_S = 240
# Long enough for faults to fall within it.
LONG = "steps = 2000"
PAIR = "min_workers = 2\nmax_workers = 2"

T = TypeVar("T")


def run(*command: str | Path, stdin: str = "", **environment: str) -> str:
    """The stdout of a command that must succeed."""
    done = subprocess.run(
        command,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
        env=os.environ | environment,
        check=False,
    )
    if done.returncode:
        raise AssertionError(f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def eventually(what: str, attempt: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + PATIENCE_S
    while not (value := attempt()):
        if time.monotonic() > deadline:
            raise AssertionError(f"never: {what}")
        time.sleep(0.3)
    return value


def s3(path: str) -> str:
    keys = f"{os.environ['AWS_ACCESS_KEY_ID']}:{os.environ['AWS_SECRET_ACCESS_KEY']}"
    signing = [
        "--aws-sigv4",
        "aws:amz:us-east-1:s3",
        "-H",
        "x-amz-content-sha256: UNSIGNED-PAYLOAD",
    ]
    return run("curl", "-fsS", *signing, "--user", keys, f"{os.environ['AWS_ENDPOINT']}/test{path}")


def stored(study: str, pattern: str) -> list[str]:
    """The keys of a study's files in which the pattern is found."""
    listing = s3(f"?list-type=2&prefix={quote(f'store/studies/{study}/', safe='')}")
    return [key for key in re.findall("<Key>(.*?)</Key>", listing) if re.search(pattern, key)]


class Case(unittest.TestCase):
    """With a scratch folder."""

    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def write_study(self, name: str, data: str, first: str, second: str) -> Path:
        """One fold of two tiny models, each with these further keys."""
        model = "architecture = 'unet-2d'\nrecipe = 'slices'\nwidth = 4\nsize = [16, 16]\nbatch = 6"
        path = self.folder / f"{name}.toml"
        path.write_text(
            '# Text stays text: "$(WILLIS_SECRET)" {{ .Values }} é \\n\n'
            f"name = '{name}'\ndata.path = '{data}'\nsplit = {{ folds = 3, run = [0] }}\n"
            f"[[model]]\nname = 'first'\n{model}\n{first}\n"
            f"[[model]]\nname = 'second'\n{model}\n{second}\n"
        )
        return path

    def reported_runs(self, study: str) -> list[dict[str, Any]]:
        """Checks that the report is in the bucket, and that both models had every step once."""
        [outcome] = stored(study, r"/train\.json$")
        result = json.loads(s3(f"/{outcome}"))
        page = s3(result["report"].removeprefix("s3://test"))
        self.assertEqual([own["model"] for own in result["runs"]], ["first", "second"])
        for own in result["runs"]:
            self.assertIn(own["model"], page)
            starts = [gang["from_step"] for gang in own["generations"]]
            ends = [gang["to_step"] for gang in own["generations"]]
            self.assertEqual([*starts, own["steps"]], [0, *ends])
        return list(result["runs"])


def write_phantoms(address: str) -> None:
    run("willis", "phantom", address, "--cases", "6", "--shape", "20x24x16")
