"""The batch scripts in a real Slurm of two nodes with two fake GPUs each, and `.ci/with-s3` around."""

import json
import os
import re
import subprocess
import sys

from support import LONG, PAIR, ROOT, Case, eventually, run, stored, write_phantoms

DATA = "s3://test/data"
FOUR_GPUS = "--nodes=2 --ntasks-per-node=2 --gpus-per-node=2"
# So that only a signal can have saved it.
NO_CHECKPOINTS = "checkpoint_every = 1_000_000"


def setUpModule() -> None:
    write_phantoms(DATA)


class Slurm(Case):
    def sbatch(self, script: str, flags: str, *arguments: str, **environment: str) -> str:
        common = ["--parsable", "--cpus-per-task=1", f"--output={self.folder}/log"]
        command = ["sbatch", *common, *flags.split(), str(ROOT / "slurm" / script), *arguments]
        job = run(*command, **environment).strip()
        self.addCleanup(run, "scancel", "--quiet", job)
        return job

    def tearDown(self) -> None:
        # For the reader of a failure: unittest's --buffer drops it otherwise.
        print(self.log(), file=sys.stderr)

    def log(self) -> str:
        path = self.folder / "log"
        return path.read_text() if path.exists() else ""

    def state(self, job: str) -> str:
        return run("squeue", "--noheader", "--states=all", "--format=%T", "--job", job).strip()

    def outcome(self, job: str) -> str:
        unfinished = ["PENDING", "RUNNING", "COMPLETING"]
        eventually("the job ends", lambda: self.state(job) not in unfinished)
        return self.state(job)

    def await_progress(self, after: int) -> None:
        """Until the log tells of a later step of the first model."""
        steps = r"first fold.* step (\d+) of \d+, loss"
        eventually("steps", lambda: any(int(n) > after for n in re.findall(steps, self.log())))

    def restart(self, job: str) -> int:
        """Cuts a requeued job's wait short, and returns the step at which it has saved."""
        eventually("the job is requeued", lambda: self.state(job) == "PENDING")
        saved = max(map(int, re.findall(r"saved at step (\d+)", self.log())))
        # A node refuses a job's credential of the second in which it has revoked the one before.
        run("scontrol", "update", f"job={job}", "StartTime=now+2")
        return saved

    def check_gpus(self, job: str) -> None:
        taken = set(re.findall(rf"Slurm gives (n\d)-job{job}-\d the GPU (\w+)", self.log()))
        self.assertEqual(taken, {("n1", "0"), ("n1", "1"), ("n2", "0"), ("n2", "1")})

    def test_a_study_outlasts_its_time_limit_and_a_requeue(self) -> None:
        first = f"{LONG}\n{NO_CHECKPOINTS}\n{PAIR}"
        study = self.write_study("limit", DATA, first, "steps = 20\nmin_workers = 4")
        study = study.rename(self.folder / "a $study.toml")
        job = self.sbatch("study.sbatch", FOUR_GPUS, str(study), "s3://test/store")
        self.await_progress(0)
        # As before the time limit, for which Slurm looks only twice a minute.
        run("scancel", "--batch", "--signal=USR1", job)
        at_limit = self.restart(job)

        self.await_progress(at_limit)
        # As when it is preempted.
        run("scontrol", "requeue", job)
        at_requeue = self.restart(job)
        self.assertGreater(at_requeue, at_limit)

        self.assertEqual(self.outcome(job), "COMPLETED")
        long, wide = self.reported_runs("limit")
        self.assertEqual(long["resumed_from"], at_requeue)
        self.assertEqual(len(wide["generations"][0]["workers"]), 4)
        self.check_gpus(job)
        self.assertNotIn("willis1.", self.log())

    def test_a_study_that_fails_fails_its_job(self) -> None:
        study = self.write_study("absent", "s3://test/nothing", "", "")
        job = self.sbatch("study.sbatch", "", str(study), "s3://test/store")
        self.assertEqual(self.outcome(job), "FAILED")
        self.assertIn("s3://test/nothing", self.log())

    def test_gpus_without_tasks_are_refused(self) -> None:
        self.assertEqual(self.outcome(self.sbatch("lend.sbatch", "--gpus-per-node=2")), "FAILED")
        self.assertIn("each GPU takes one task", self.log())

    def test_lent_gpus_save_as_they_leave(self) -> None:
        secret = {"WILLIS_SECRET": "a secret that only the tests know"}
        serve = ["willis", "coordinator", "--store=s3://test/store", f"--data-root={DATA}"]
        coordinator = subprocess.Popen(serve, env=os.environ | secret, stderr=subprocess.DEVNULL)
        self.addCleanup(coordinator.wait)
        self.addCleanup(coordinator.terminate)

        def access(role: str) -> dict[str, str]:
            token = run("willis", "token", "create", f"--role={role}", "--user=ada", **secret)
            return {"WILLIS_COORDINATOR": "http://127.0.0.1:7457", "WILLIS_TOKEN": token}

        job = self.sbatch("lend.sbatch", FOUR_GPUS, **access("worker"))
        eventually("the workers start", lambda: self.log().count("works for") == 4)
        self.check_gpus(job)
        endless = f"steps = 100_000_000\n{NO_CHECKPOINTS}\nmin_workers = 4"
        user = access("submitter")
        run("willis", "submit", self.write_study("lent", DATA, endless, endless), **user)

        def step() -> int:
            return int(
                json.loads(run("willis", "status", "lent", "--json", **user))["runs"][0]["step"]
            )

        eventually("steps", step)
        self.assertFalse(stored("lent", "/checkpoints/"))
        # As before the time limit.
        run("scancel", "--signal=TERM", job)
        self.assertEqual(self.outcome(job), "COMPLETED")
        self.assertTrue(stored("lent", "/checkpoints/"))
