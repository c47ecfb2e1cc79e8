"""Scripts, run by the local backend in this process."""

from finetune_client.backends.local.placement import adapt
from finetune_client.backends.local.runner import run_locally
from finetune_client.job_input import JobFile, bundled_runtimes
from jobs import job, runtime, script

RUNTIMES = [*bundled_runtimes(), *(runtime(name, launcher=name, default=False) for name in ("plain", "none"))]


class Log:
    def __init__(self, react):
        self.lines, self.statuses, self._react = [], [], react

    def line(self, text):
        self.lines.append(text)
        self._react(text)

    def log(self, line):
        self.line(str(line))

    def update(self, status):
        self.statuses.append(status)

    def __str__(self):
        return "\n".join(self.lines)


def run_script(written, launcher="plain", folders=None, react=lambda line: None, **spec):
    """Only the launcher torchrun imports torch."""
    spec = {"backoffLimit": 0} | ({} if launcher == "torchrun" else {"runtime": launcher}) | spec
    local = adapt(JobFile("test", job(changes=script(**written), **spec), RUNTIMES), folders or {})
    log = Log(react)
    status = run_locally(lambda: local.job, local.run, RUNTIMES, log)
    print(log)
    return status, log


class EditedJob:
    """Keeps its status from one run to the next, as a job on a cluster does."""

    def __init__(self, **spec):
        self._spec, self._status = {"runtime": "plain", "backoffLimit": 0} | spec, None

    def run(self, written, **changes):
        edited, log = job(changes=script(**written), **self._spec | changes), Log(lambda _: None)
        wanted = edited.model_copy(update={"status": self._status})
        self._status = run_locally(lambda: wanted, edited.run, RUNTIMES, log)
        print(log)
        return self._status, log


def check_script_runs(root):
    """One job goes through a failure, a new runId, another script and a revert, as it would on a cluster."""
    source = """\
import os, sys, time
from finetune_trainer import output_folder, report_checkpoint, report_result
if (saved := output_folder() / "checkpoint").exists():
    (output_folder() / "model").mkdir(exist_ok=True)
    (output_folder() / "model/weights").touch()
    print("TRAINED")
    sys.exit(report_result(metrics={"f1": 1}, value=saved.read_text()))
time.sleep(1)
if os.environ["RANK"] == "0":
    saved.write_text(os.environ["FINETUNE_RUN"])
    report_checkpoint(1)
    sys.exit(3)
"""
    edited = EditedJob(output=f"{root}/$(FINETUNE_RUN)", nodes=2)

    def run(run_id, source=source):
        status, log = edited.run({"source": source}, runId=run_id)
        return status, str(log).count("TRAINED")

    failed, _ = run("1")
    retried, trained = run("2")
    assert (failed.phase, retried.result.value, trained) == ("Failed", f'"{failed.run}"', 2)
    assert run("2", "print('another script')")[0].phase == "Complete"
    reverted, trained = run("2")
    assert (reverted.result, trained) == (retried.result, 0)
