"""The parts of the cluster that the operator watches and lists."""

from collections.abc import Sequence
from typing import NamedTuple

from finetune_api import names

NAMESPACED = (names.JOB_PLURAL, "pods", "services")


class Scope(NamedTuple):
    """What one watch covers."""

    plural: str
    namespace: str = ""

    def __str__(self) -> str:
        return f"{self.plural} in {self.namespace}" if self.namespace else self.plural

    @property
    def path(self) -> str:
        root = "/api/v1" if self.selector else f"/apis/{names.API_VERSION}"
        return f"{root}/namespaces/{self.namespace}/{self.plural}" if self.namespace else f"{root}/{self.plural}"

    @property
    def selector(self) -> str:
        return "" if self.plural in (names.JOB_PLURAL, names.RUNTIME_PLURAL) else names.JOB_UID_LABEL


RUNTIMES = Scope(names.RUNTIME_PLURAL)


def scopes_of(namespaces: Sequence[str]) -> list[Scope]:
    """With no namespaces, those of the whole cluster."""
    return [RUNTIMES, *(Scope(plural, namespace) for plural in NAMESPACED for namespace in namespaces or [""])]
