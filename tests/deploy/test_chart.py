"""The chart and the Job of `submit --kubernetes`, without a cluster."""

import json
import tomllib
from typing import Any

import yaml

from support import CHART, ROOT, Case, run

EVERYTHING = ROOT / "tests/deploy/everything.yaml"


class Chart(Case):
    def validate(self, manifest: str) -> dict[str, Any]:
        """The objects by KIND/NAME, if they fit the oldest Kubernetes that the chart allows."""
        objects = [own for own in yaml.safe_load_all(manifest) if own]
        # Their schemas come with the Prometheus Operator.
        known = [own for own in objects if own["kind"] not in ["ServiceMonitor", "PrometheusRule"]]
        (self.folder / "all.yaml").write_text(yaml.safe_dump_all(known))
        run("kubernetes-validate", "--strict", "-k", "1.31", self.folder / "all.yaml")
        return {f"{own['kind']}/{own['metadata']['name']}": own for own in objects}

    def render(self, *flags: str) -> dict[str, Any]:
        run("helm", "lint", "--strict", CHART, *flags, KUBECONFIG="/dev/null")
        return self.validate(run("helm", "template", "lab", CHART, *flags, KUBECONFIG="/dev/null"))

    def test_its_versions_are_those_of_the_program(self) -> None:
        version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"][
            "version"
        ]
        chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
        self.assertEqual([chart["version"], chart["appVersion"]], [version, version])

    def test_by_default_the_store_is_on_a_claim(self) -> None:
        self.assertIn("PersistentVolumeClaim/lab-volume", self.render())

    def test_monitoring_is_off_until_it_is_asked_for(self) -> None:
        plain, objects = json.dumps(self.render()), self.render(f"--values={EVERYTHING}")
        for words in ["--metrics-by-run", "--http-behind-tls", "PrometheusRule", "grafana"]:
            self.assertEqual([words in plain, words in json.dumps(objects)], [False, True], words)
        rules, panels = (
            (CHART / "files" / own).read_text() for own in ["alerts.yaml", "grafana.json"]
        )
        self.assertEqual(objects["PrometheusRule/lab-alerts"]["spec"], yaml.safe_load(rules))
        self.assertEqual(objects["ConfigMap/lab-grafana"]["data"], {"willis.json": panels})

    def test_pools_replace_the_defaults(self) -> None:
        objects = self.render(f"--values={EVERYTHING}")
        self.assertNotIn("PersistentVolumeClaim/lab-volume", objects)
        big, plain = (objects[f"Deployment/lab-worker-{name}"]["spec"] for name in ["big", "plain"])
        self.assertEqual([big["replicas"], plain["replicas"]], [3, 0])
        [on_gpus], [on_cpu] = (own["template"]["spec"]["containers"] for own in [big, plain])
        self.assertEqual(on_gpus["resources"]["limits"], {"memory": "64Gi", "nvidia.com/gpu": 4})
        self.assertIn("--processes=4", on_gpus["args"])
        self.assertEqual(on_gpus["image"], on_cpu["image"] + "-cuda")
        self.assertEqual(on_cpu["resources"]["limits"], {"memory": "64Gi"})
        self.assertNotIn("WILLIS_SECRET", json.dumps(on_gpus))

        [coordinator] = objects["Deployment/lab-coordinator"]["spec"]["template"]["spec"][
            "containers"
        ]
        self.assertIn('--data-root=s3://lab/a: "b" #$$(WILLIS_SECRET)', coordinator["args"])
        monitor = objects["ServiceMonitor/lab-metrics"]["spec"]
        service = objects["Service/lab-metrics"]
        self.assertEqual(monitor["selector"]["matchLabels"], service["metadata"]["labels"])
        self.assertEqual(monitor["endpoints"][0]["port"], service["spec"]["ports"][0]["name"])

    def test_a_study_makes_one_job_that_can_be_queued(self) -> None:
        study = self.write_study("s", "data", "", "")
        flags = ["--set=store=s3://lab/store,job.queue=gpus", f"--set-file=job.study={study}"]
        objects = self.render(*flags)
        self.assertFalse([name for name in objects if name.startswith("Deployment")])
        job = objects["Job/lab"]
        self.assertEqual(job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"], "gpus")
        self.assertTrue(job["spec"]["suspend"])
        annotations = job["spec"]["template"]["metadata"]["annotations"]
        self.assertEqual(annotations["willis/study"], study.read_text())

    def test_wrong_values_are_named(self) -> None:
        for values, words in [
            ("worker.gpu=1", "gpu"),
            ("pools.a.replicas=-1", "replicas"),
            ("store=lab/store", "store"),
            ("store=s3://lab/store", "set dataRoots"),
            ("job.study=x", "set store or volume.existingClaim"),
            ("job.queue=gpus", "needs a study"),
        ]:
            with (
                self.subTest(values),
                self.assertRaisesRegex(AssertionError, f"(?s)Error.*{words}"),
            ):
                run("helm", "template", "lab", CHART, f"--set={values}", KUBECONFIG="/dev/null")

    def test_the_submitted_job_fits_the_schema(self) -> None:
        study = self.write_study("s", "data", "", "")
        for flags in [[], ["--token-secret=ada", "--pull-secret=registry"]]:
            self.validate(run("willis", "submit", study, "--kubernetes", *flags))
