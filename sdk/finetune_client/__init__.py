"""`Client`, and the `finetune` command. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING

from finetune_client.errors import ClientError, ClusterError, JobFailed, JobNotFound, Unusable, WaitTimedOut

if TYPE_CHECKING:
    from finetune_client.client import Client
    from finetune_client.types import Job, Node, Runtime

__all__ = [
    "Client",
    "ClientError",
    "ClusterError",
    "Job",
    "JobFailed",
    "JobNotFound",
    "Node",
    "Runtime",
    "Unusable",
    "WaitTimedOut",
]

if not TYPE_CHECKING:  # or a type checker would pass any misspelt name

    def __getattr__(name):
        """These need pydantic, for which `finetune --help` has no time."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{'client' if name == 'Client' else 'types'}"), name)
