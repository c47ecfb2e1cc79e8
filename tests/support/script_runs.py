"""Scripts, run by the local backend in this process."""

from finetune_client.backends.local.backend import adapt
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
    status = run_locally(lambda: local.job, RUNTIMES, log)
    print(log)
    return status, log
