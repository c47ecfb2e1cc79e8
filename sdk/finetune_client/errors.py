"""What the client raises. The command prints each without a traceback, and exits with its code."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from finetune_client.types import Job

INTERRUPTED = 130


class ClientError(click.ClickException):
    """The base of all errors here."""


class JobFailed(ClientError, RuntimeError):
    """The job ended in a state other than the one that was waited for."""

    def __init__(self, message: str, job: "Job") -> None:
        super().__init__(message)
        self.job = job

    def __str__(self) -> str:
        return "\n\n".join(filter(None, (self.message, self.job.traceback)))

    def __reduce__(self) -> tuple[type, tuple[str, "Job"]]:
        return type(self), (self.message, self.job)


class Unusable(ClientError, ValueError):
    """The job, an argument or the installation is wrong, and nothing has been run."""

    exit_code = 2


class ClusterError(ClientError, RuntimeError):
    """The cluster is not configured, cannot be reached, or refuses."""

    exit_code = 3


class Unreachable(ClusterError):
    """The same request may succeed later."""


class JobNotFound(ClientError, RuntimeError):
    exit_code = 4


class WaitTimedOut(ClientError, TimeoutError):
    exit_code = 5


def require_trainer(user: str) -> None:
    """Names the missing extra, before an import would fail."""
    if not all(map(find_spec, ("torch", "transformers", "pyarrow", "matplotlib", "sklearn", "xopen"))):
        raise Unusable(f"{user} needs torch. Install this package with its [trainer] extra.")
