"""The chart in a real cluster, with the image loaded and `.ci/with-s3` around."""

import json
import os
import subprocess
import sys
from typing import Any

from support import CHART, LONG, PAIR, Case, eventually, run, stored, write_phantoms

COORDINATOR = "app.kubernetes.io/component=coordinator"
WORKERS = "app.kubernetes.io/component=worker"
# The second model needs a third worker, so that no study ends before its pool has grown.
MODELS = [f"{LONG}\ncheckpoint_every = 100\n{PAIR}", "steps = 20\nmin_workers = 3"]
LIMIT_MIB = 700


def setUpModule() -> None:
    write_phantoms("s3://test/data/phantoms")


class Kubernetes(Case):
    def setUp(self) -> None:
        super().setUp()
        self.namespace = self.id().split(".")[-1].replace("_", "-")[:60].strip("-")
        run("kubectl", "create", "namespace", self.namespace)
        self.addCleanup(run, "kubectl", "delete", "namespace", self.namespace, "--wait=false")
        # The API server refuses any pod that may gain privileges or run as root.
        label = "pod-security.kubernetes.io/enforce=restricted"
        run("kubectl", "label", "namespace", self.namespace, label)
        keys = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
        literals = [f"--from-literal={key}={os.environ[key]}" for key in keys]
        self.kubectl("create", "secret", "generic", "keys", *literals)
        small = {"cpu": "10m", "memory": "64Mi"}
        limits = {"cpu": "1", "memory": f"{LIMIT_MIB}Mi"}
        self.values: dict[str, Any] = {
            "store": "s3://test/store",
            "dataRoots": ["s3://test/data"],
            "s3": {"secret": "keys", "endpoint": os.environ["AWS_ENDPOINT"]},
            "coordinator": {"resources": {"requests": small}},
            "worker": {"replicas": 2, "resources": {"requests": small, "limits": limits}},
        }

    def tearDown(self) -> None:
        # For the reader of a failure: unittest's --buffer drops it otherwise.
        logs = [
            "logs",
            "--selector=app.kubernetes.io/name",
            "--all-containers",
            "--prefix",
            "--tail=30",
        ]
        for command in [["get", "pods,jobs"], ["events", "--types=Warning"], logs]:
            command = ["kubectl", "--namespace", self.namespace, *command]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            print(done.stdout, file=sys.stderr)

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        return run("kubectl", "--namespace", self.namespace, *arguments, stdin=stdin)

    def helm(self, *arguments: str) -> str:
        return run("helm", "--namespace", self.namespace, *arguments)

    def chart(self, verb: str, *flags: str) -> str:
        (self.folder / "values.json").write_text(json.dumps(self.values))
        return self.helm(verb, "lab", str(CHART), f"--values={self.folder}/values.json", *flags)

    def pods(self, selector: str) -> list[str]:
        """Those that have not ended, by name."""
        alive = "--field-selector=status.phase!=Succeeded,status.phase!=Failed"
        names = self.kubectl("get", "pods", "--selector", selector, alive, "--output=name")
        return [name.removeprefix("pod/") for name in names.split()]

    def submit(self, *arguments: str) -> str:
        job = run("willis", "submit", *arguments, "--kubernetes", "--release=lab", "--user=ada")
        return self.kubectl("apply", "--filename=-", "--output=name", stdin=job).strip()

    def outcome(self, job: str) -> str:
        def ending() -> str:
            kinds = self.kubectl("get", job, "--output=jsonpath={.status.conditions[*].type}")
            return "".join(kind for kind in kinds.split() if kind in ["Complete", "Failed"])

        return eventually(f"{job} ends", ending)

    def delete_mid_run(self, study: str, *pods: str) -> None:
        eventually("a checkpoint", lambda: stored(study, "/first/.*/checkpoints/"))
        self.kubectl("delete", "pods", *pods, "--wait=false")

    def check_gangs(self, study: str) -> None:
        first, second = self.reported_runs(study)
        self.assertGreater(len(first["generations"]), 1)
        self.assertEqual(len(second["generations"][0]["workers"]), 3)

    def test_service(self) -> None:
        self.chart("install", "--wait")
        self.helm("test", "lab")
        create = ["willis", "token", "create", "--role=admin", "--user=root"]
        token = self.kubectl("exec", "deploy/lab-coordinator", "--", *create).strip()

        job = self.submit(str(self.write_study("service", "phantoms", *MODELS)))
        deleted = self.pods(WORKERS)[0]
        self.delete_mid_run("service", deleted, *self.pods(COORDINATOR))
        self.values["worker"]["replicas"] = 3
        self.chart("upgrade", "--wait")
        self.assertEqual(self.outcome(job), "Complete")
        self.check_gangs("service")
        gangs = self.reported_runs("service")[0]["generations"]
        self.assertIn(deleted, gangs[0]["workers"])
        self.assertNotIn(deleted, gangs[-1]["workers"])

        # With a token from before the upgrade.
        address = self.kubectl("get", "service/lab-coordinator", "-o=jsonpath={.spec.clusterIP}")
        asking = ["willis", "status", "--json", f"--coordinator=https://{address}:7457"]
        status = json.loads(run(*asking, WILLIS_TOKEN=token))
        self.assertEqual(status["studies"][0]["owner"], "ada")
        self.assertEqual([own["threads"] for own in status["workers"]], [1, 1, 1])
        for worker in status["workers"]:
            self.assertLess(abs(worker["memory_mib"] - LIMIT_MIB), 100)

        job = self.submit(str(self.write_study("absent", "nothing", "", "")))
        self.assertEqual(self.outcome(job), "Failed")
        self.assertEqual(self.kubectl("get", job, "--output=jsonpath={.status.failed}"), "1")
        self.assertIn("s3://test/data/nothing", self.kubectl("logs", job))

    def start_alone(self, name: str, data: str, *flags: str) -> None:
        study = self.write_study(name, data, *MODELS)
        manifest = self.chart("template", f"--set-file=job.study={study}", *flags)
        self.kubectl("apply", "--filename=-", stdin=manifest)

    def patch_job(self, **spec: int) -> None:
        self.kubectl("patch", "job/lab", "--type=merge", "--patch", json.dumps({"spec": spec}))

    def test_stand_alone(self) -> None:
        self.start_alone("alone", "phantoms", "--set=job.queue=gpus")
        # As Kueue admits it.
        self.patch_job(suspend=False)
        eventually("a checkpoint", lambda: stored("alone", "/checkpoints/"))
        # One has the coordinator, and the other only a worker.
        self.delete_mid_run("alone", *self.pods(WORKERS))
        self.patch_job(completions=3, parallelism=3)
        self.assertEqual(self.outcome("job/lab"), "Complete")
        self.assertEqual(self.pods(WORKERS), [])
        self.check_gangs("alone")
        self.assertEqual(len(stored("alone", "/jobs/terms/")), 2)

    def test_stand_alone_failure(self) -> None:
        self.start_alone("failing", "nothing")
        self.assertEqual(self.outcome("job/lab"), "Failed")
        self.assertEqual(self.pods(WORKERS), [])

    def test_volume(self) -> None:
        # The cluster has no provisioner, and Kubernetes sets no owner on a host's folder.
        self.folder.chmod(0o755)
        disk = self.folder / "disk"
        write_phantoms(str(disk / "phantoms"))
        os.chown(disk, 65532, 65532)
        source = {"hostPath": {"path": str(disk)}, "capacity": {"storage": "100Gi"}}
        spec = {"accessModes": ["ReadWriteOnce"], **source}
        volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"}}
        self.kubectl("apply", "--filename=-", stdin=json.dumps({**volume, "spec": spec}))
        self.addCleanup(run, "kubectl", "delete", "persistentvolume/disk", "--wait=false")
        del self.values["store"], self.values["dataRoots"], self.values["s3"]

        self.chart("install", "--wait")
        job = self.submit(str(self.write_study("disk", "phantoms", "steps = 5", "steps = 5")))
        self.assertEqual(self.outcome(job), "Complete")
        self.assertTrue(list(disk.glob("store/studies/disk/reports/*/*.html")))

        kept = ["get", "secret/lab-secret", "pvc/lab-volume", "-o=jsonpath={..uid} {..data.secret}"]
        before = self.kubectl(*kept)
        self.helm("uninstall", "lab", "--wait")
        self.chart("install", "--wait")
        self.assertEqual(self.kubectl(*kept), before)
        self.helm("uninstall", "lab", "--wait")
