"""`finetune run` as a process, with its launchers and ranks."""

import contextlib
import os
import signal
import subprocess

import psutil
import yaml

from jobs import document
from training import FINETUNE
from waiting import eventually


def job_file(folder, recipe, fault=None, **spec):
    """`fault` is from `injected_faults`."""
    path = folder / "job.yaml"
    if fault:
        (folder / "fault").mkdir(exist_ok=True)
        (folder / "fault/sitecustomize.py").write_text(fault)
        spec["env"] = [{"name": "PYTHONPATH", "value": str(folder / "fault")}]
    path.write_text(yaml.safe_dump(document(recipe=recipe, **spec)))
    return path


@contextlib.contextmanager
def started(path, line_with="step 1/"):
    """Yields the command once it trains, and checks afterwards that none of its processes is left."""
    command = [*FINETUNE, "run", path, "--json"]
    environment = os.environ | {"TMPDIR": str(path.parent)}  # a command that is killed cannot clean up
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job hands down an ignored one
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment) as run:
        try:
            assert any(line_with in line for line in run.stderr)
            children = run.children(recursive=True)
            yield run
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                run.kill()
    eventually(lambda: not any(map(is_alive, children)))


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def workers(run):
    """The ranks. They share their command line with the process that forked them, but each leads a session."""
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
        children = run.children(recursive=True)
        return [child for child in children if "-u" in child.cmdline() and os.getsid(child.pid) == child.pid]
    return []
