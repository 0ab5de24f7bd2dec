"""What real TensorBoard, MLflow and Prometheus servers read back."""

import json
import signal
import socket
import struct
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from lab import ENDLESS, TINY, Lab, answers, fetch, fetch_json, free_address, kill
from support import CHART, eventually, run

CURVES = [
    "loss",
    "validation_dice",
    "learning_rate",
    "samples_per_s",
    "data_seconds",
    "compute_seconds",
    "all_reduce_seconds",
]
RUN = "unet fold 0 seed 1"
# Long enough for two faults to fall within it.
STEPS = 20_000
# So that every other checkpoint falls between two points of the curves.
CHECKPOINT_EVERY = 750

Curves = dict[str, list[tuple[int, float]]]


def as_f32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])


def by_key(entries: list[dict[str, Any]]) -> dict[str, Any]:
    return {own["key"]: own["value"] for own in entries}


class Feeds(Lab):
    def setUp(self) -> None:
        super().setUp()
        self.write_data()
        self.mlflow, self.prometheus = free_address(), free_address()

    def start_mlflow(self) -> None:
        host, port = self.mlflow.split(":")
        self.start(
            "mlflow",
            *["mlflow", "server", f"--host={host}", f"--port={port}", "--workers=1"],
            f"--backend-store-uri=sqlite:///{self.folder}/mlflow.db",
            MLFLOW_DISABLE_TELEMETRY="true",
            DO_NOT_TRACK="true",
            MLFLOW_MODEL_CATALOG_URI="",
            MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
        )
        eventually("MLflow answers", lambda: answers(f"http://{self.mlflow}/health"))

    def ask_mlflow(self, call: str, body: object = None) -> Any:
        return fetch_json(f"http://{self.mlflow}/api/2.0/mlflow/{call}", body=body)

    def tracked(self, study: str) -> dict[str, Any]:
        """By name. No name is there twice."""
        experiments = self.ask_mlflow("experiments/search", {"max_results": 10})["experiments"]
        query = {
            "experiment_ids": [own["experiment_id"] for own in experiments],
            "filter": f"tags.`willis.study` = '{study}'",
        }
        runs = self.ask_mlflow("runs/search", query).get("runs", [])
        named = {own["info"]["run_name"]: own for own in runs}
        self.assertEqual(len(named), len(runs))
        return named

    def assert_state(self, study: str, name: str, status: str, reason: str = "") -> None:
        own = self.tracked(study)[name]
        self.assertEqual(own["info"]["status"], status)
        self.assertIn(reason, by_key(own["data"]["tags"]).get("willis.reason", ""))
        if status not in ["RUNNING", "SCHEDULED"]:
            self.assertGreaterEqual(int(own["info"]["end_time"]), int(own["info"]["start_time"]))

    def await_state(self, study: str, name: str, status: str, reason: str = "") -> None:
        def status_now() -> Any:
            return self.tracked(study).get(name, {}).get("info", {}).get("status")

        eventually(f"{name} is {status}", lambda: status_now() == status)
        self.assert_state(study, name, status, reason)

    def mlflow_curve(self, study: str, key: str) -> list[tuple[int, float]]:
        if not (child := self.tracked(study).get(RUN)):
            return []
        query = urlencode(
            {"run_id": child["info"]["run_id"], "metric_key": key, "max_results": 1000}
        )
        history = self.ask_mlflow(f"metrics/get-history?{query}").get("metrics", [])
        return sorted((int(own["step"]), own["value"]) for own in history)

    def recorded(self, study: str) -> Curves:
        points = self.api(f"studies/{study}/runs/unet/0/1")["points"]
        return {
            key: [(own["step"], own[key]) for own in points if own[key] is not None]
            for key in CURVES
        }

    def start_prometheus(self) -> None:
        job = {"job_name": "willis", "static_configs": [{"targets": [self.http]}]}
        rules = [str(CHART / "files/alerts.yaml")]
        config = {
            "global": {"scrape_interval": "500ms"},
            "scrape_configs": [job],
            "rule_files": rules,
        }
        (self.folder / "prometheus.yml").write_text(json.dumps(config))
        self.start(
            "prometheus",
            "prometheus",
            f"--web.listen-address={self.prometheus}",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=series",
        )
        eventually("Prometheus answers", lambda: answers(f"http://{self.prometheus}/-/ready"))

    def query(self, expression: str) -> list[dict[str, Any]]:
        url = f"http://{self.prometheus}/api/v1/query?{urlencode({'query': expression})}"
        return list(fetch_json(url)["data"]["result"])

    def test_all_three_have_each_value_once_after_sigterm_and_sigkill(self) -> None:
        self.start_prometheus()
        self.start_mlflow()
        study = self.write(
            "fed", {"unet": f"{TINY}\nsteps = {STEPS}\ncheckpoint_every = {CHECKPOINT_EVERY}"}
        )
        flags = [f"--mlflow=http://{self.mlflow}", f"--http={self.http}", "--metrics-by-run"]

        process, _ = self.train(study, *flags)
        eventually("MLflow has a curve", lambda: self.mlflow_curve("fed", "loss"))
        self.assert_state("fed", RUN, "RUNNING")
        process.send_signal(signal.SIGTERM)
        self.assertEqual(process.wait(), 130)
        for name in ["fed", RUN]:
            self.assert_state("fed", name, "KILLED", "interrupted")
        stopped = self.mlflow_curve("fed", "loss")[-1][0]

        process, _ = self.train(study, *flags)
        self.await_state("fed", RUN, "RUNNING")
        # Past a checkpoint, so that the steps which SIGKILL takes away follow some that it leaves.
        later = f"willis_run_step > {stopped + CHECKPOINT_EVERY + 500}"
        eventually("Prometheus sees it go on", lambda: self.query(later))
        self.check_metrics_and_grafana()
        kill(process)

        process, link = self.train(study, *flags, "--stay")
        self.token = fetch_json(f"http://{self.http}/session", link.split("=")[1], {})["session"]
        self.await_state("fed", "fed", "FINISHED")
        self.assertEqual(len(self.api("studies/fed/runs/unet/0/1")["generations"]), 3)
        curves = self.recorded("fed")
        self.assertEqual([step for step, _ in curves["loss"]], list(range(100, STEPS + 1, 100)))
        self.assertGreater(len(curves["validation_dice"]), 3)
        self.check_mlflow("fed", curves)
        self.check_tensorboard(curves)
        self.check_prometheus(curves, stopped)

        kill(process)
        changed = self.folder / "changed.toml"
        changed.write_text(study.read_text().replace("batch = 6", "batch = 4"))
        refused = self.start("refused", "willis", "train", changed, f"--store={self.store}", *flags)
        self.assertNotEqual(refused.wait(), 0)
        self.assertIn("batch", self.log("refused"))
        self.assert_state("fed", "fed", "FINISHED")

    def check_mlflow(self, study: str, curves: Curves) -> None:
        self.assertEqual({key: self.mlflow_curve(study, key) for key in CURVES}, curves)
        self.assert_state(study, RUN, "FINISHED")
        tracked = self.tracked(study)
        self.assertEqual(set(tracked), {study, RUN})
        data = {part: by_key(entries) for part, entries in tracked[RUN]["data"].items()}
        self.assertEqual(data["tags"]["mlflow.parentRunId"], tracked[study]["info"]["run_id"])
        ends = [int(tracked[name]["info"]["end_time"]) for name in [study, RUN]]
        self.assertAlmostEqual(ends[0], ends[1], delta=1)
        parameters = [data["params"][key] for key in ["architecture", "batch", "size", "fold"]]
        self.assertEqual(parameters, ["unet-2d", "6", "[16,16]", "0"])
        [outcome] = (self.store / "studies" / study).glob("reports/*/train.json")
        scores = json.loads(outcome.read_text())["runs"][0]["dataset"]["1"]
        self.assertEqual(data["metrics"]["final/1/volume_dice"], scores["volume_dice"])
        lesions = scores["over_cases"]["lesion_f1"]["mean"]
        self.assertEqual(data["metrics"]["final/1/mean_lesion_f1"], lesions)

    def check_tensorboard(self, curves: Curves) -> None:
        address = free_address()
        host, port = address.split(":")
        flags = [f"--host={host}", f"--port={port}", "--load_fast=false"]
        self.start("tensorboard", "tensorboard", f"--logdir={self.store}/studies/fed/runs", *flags)

        def read(tag: str) -> list[tuple[int, float]]:
            query = urlencode({"run": "unet/seed-1/fold-0/events", "tag": tag})
            url = f"http://{address}/data/plugin/scalars/scalars?{query}"
            return [(step, value) for _, step, value in fetch_json(url)] if answers(url) else []

        eventually("TensorBoard has the last step", lambda: STEPS in dict(read(CURVES[-1])))
        for tag, curve in curves.items():
            self.assertEqual(read(tag), [(step, as_f32(value)) for step, value in curve], tag)

    def check_prometheus(self, curves: Curves, stopped: int) -> None:
        def scraped(name: str) -> dict[float, float]:
            [series] = self.query(
                f'willis_run_{name}{{study="fed",model="unet",fold="0",seed="1"}}[1h]'
            )
            return {time: float(value) for time, value in series["values"]}

        steps = scraped("step")
        self.assertLess(min(steps.values()), stopped)
        self.assertGreater(max(steps.values()), stopped)
        # Steps that were taken again have the same loss, but not the same speed.
        for name in ["loss", "learning_rate"]:
            recorded = dict(curves[name])
            self.assertEqual(
                scraped(name), {time: recorded[int(step)] for time, step in steps.items()}
            )

    def check_metrics_and_grafana(self) -> None:
        run("promtool", "check", "metrics", stdin=fetch(f"http://{self.http}/metrics"))
        for panel in json.loads((CHART / "files/grafana.json").read_text())["panels"]:
            self.assertTrue(self.query(panel["targets"][0]["expr"]), panel["title"])

    def test_a_service_catches_up_and_gives_every_run_its_state(self) -> None:
        coordinator = self.coordinator(f"--mlflow=http://{self.mlflow}")
        worker = self.worker("a")
        self.client("submit", self.write("early", {"unet": f"{TINY}\nsteps = 400"}), "--wait")
        self.assertIn("willis_mlflow_behind 1\n", fetch(f"http://{self.http}/metrics"))
        self.client(
            "submit", self.write("diverges", {"unet": f"{TINY}\nsteps = 100\nlearning_rate = 1e30"})
        )
        self.start_mlflow()
        self.client("submit", self.write("endless", {"unet": f"{TINY}\n{ENDLESS}"}))

        self.await_state("early", "early", "FINISHED")
        self.check_mlflow("early", self.recorded("early"))
        for name in [RUN, "diverges"]:
            self.await_state("diverges", name, "FAILED", "has diverged")
        self.await_state("endless", RUN, "RUNNING")
        self.assertIn("willis_mlflow_behind 0\n", fetch(f"http://{self.http}/metrics"))
        kill(worker)
        self.await_state("endless", RUN, "SCHEDULED", "worker")
        self.client("cancel", "endless")
        self.await_state("endless", "endless", "KILLED", "lab has cancelled it")
        self.assert_state("endless", RUN, "KILLED", "lab has cancelled it")
        self.client("resume", "endless")
        self.await_state("endless", "endless", "RUNNING")
        coordinator.send_signal(signal.SIGTERM)
        self.assertEqual(coordinator.wait(), 0)
        for name in ["endless", RUN]:
            self.assert_state("endless", name, "KILLED", "its coordinator has stopped")

    def test_a_tracker_that_never_answers_holds_up_no_training(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as silent:
            flag = f"--mlflow=http://127.0.0.1:{silent.getsockname()[1]}"
            process, _ = self.train(self.write("s", {"unet": f"{TINY}\nsteps = 100"}), flag)
            self.assertEqual(process.wait(), 0)
        self.assertIn("MLflow is not up to date", self.log("train"))

    def test_the_rules_raise_their_alerts(self) -> None:
        self.assertIn(
            "6 rules found", run("promtool", "check", "rules", CHART / "files/alerts.yaml")
        )
        run("promtool", "test", "rules", Path(__file__).with_name("alerts_test.yaml"))
