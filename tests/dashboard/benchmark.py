"""Times how long Chromium takes to open a finished study of 100 runs of 250,000 steps.

Training that takes GPU-months, so a real study of 200 steps a run stands in. Its curves have as many
points as those of any longer run, and its records are rewritten to count 1,250 steps for each.
"""

import json
import os
import re
import statistics
import unittest
from typing import Any

from blake3 import blake3
from selenium.webdriver.common.keys import Keys

from browser import Browsing
from lab import TINY, kill
from support import eventually

TRAINED_STEPS = 200
FACTOR = 1250
TRIALS = 5
COUNTS = ["step", "steps", "from_step", "to_step", "weights_step", "samples"]
# Milliseconds from the start of the navigation until the page has drawn something that matches.
WATCH = """
window.shown = {};
for (const selector of ["a.run", "#comparison table"]) {
  const observer = new MutationObserver(() => {
    if (!document.querySelector(selector)) return;
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => (shown[selector] = performance.now())));
  });
  observer.observe(document, { childList: true, subtree: true });
}
"""


def stretch(value: Any) -> Any:
    """A manifest's body, as if each step stood for FACTOR."""
    if isinstance(value, list):
        return [stretch(own) for own in value]
    if not isinstance(value, dict):
        return value
    stretched = {key: stretch(own) for key, own in value.items()}
    stretched |= {key: value[key] * FACTOR for key in COUNTS if isinstance(value.get(key), int)}
    if "losses" in value:
        stretched["losses"] = [[total * FACTOR, count * FACTOR] for total, count in value["losses"]]
    if "seconds" in value:
        stretched["seconds"] = [own * FACTOR for own in value["seconds"]]
    return stretched


def checksum(body: Any) -> str:
    """Of the JSON that serde writes, which differs from Python's in small numbers alone."""
    text = json.dumps(body, separators=(",", ":"), ensure_ascii=False)
    text = re.sub(r"\b(\d)\.?(\d*)e-05\b", r"0.0000\1\2", text)
    return blake3(re.sub(r"(\de-)0(\d)\b", r"\1\2", text).encode()).hexdigest()


class Opening(Browsing):
    def test(self) -> None:
        self.write_data(250)
        coordinator, worker = self.coordinator(), self.worker("a")
        keys = f"{TINY}\nsteps = {TRAINED_STEPS}\nseeds = [1, 2, 3, 4]"
        study = self.write("large", {f"model-{n}": keys for n in range(5)}, "folds = 5")
        command = ["willis", "submit", str(study), "--wait", f"--coordinator={self.grpc}"]
        self.assertEqual(self.start("submit", *command, WILLIS_TOKEN=self.token).wait(), 0)
        kill(worker)
        for pattern in ["**/result.json", "**/findings.json", "cluster/studies/*/*.json"]:
            for path in self.store.glob(pattern):
                body = stretch(json.loads(path.read_text())["body"])
                manifest = {"format": 1, "digest": checksum(body), "body": body}
                path.write_text(json.dumps(manifest, indent=2))

        self.open_browser(f"http://{self.http}/")
        self.press("#token", self.token + Keys.ENTER)
        self.see("main", "large")
        self.browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": WATCH})
        times: dict[str, list[list[float]]] = {"after a restart": [], "again": []}
        for _ in range(TRIALS):
            kill(coordinator)
            coordinator = self.coordinator()
            for own in times.values():
                own.append(self.open_study())
        runs = self.api("studies/large")["runs"]
        self.assertEqual([own["points"][-1]["step"] for own in runs], 100 * [250_000])
        self.assertEqual(len(self.texts(".plot:first-child polyline")), 100)

        print(f"\nload average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
        for when, trials in times.items():
            for part, taken in zip(["grid and curves", "comparison too"], zip(*trials)):
                print(
                    f"{when}, {part}: median {statistics.median(taken):.0f} ms, most {max(taken):.0f} ms"
                )

    def open_study(self) -> list[float]:
        self.browser.get("about:blank")
        self.browser.get(f"http://{self.http}/#/studies/large")
        shown = eventually(
            "all is drawn", lambda: self.script("return shown['#comparison table'] && shown")
        )
        return [shown["a.run"], shown["#comparison table"]]


if __name__ == "__main__":
    unittest.main()
