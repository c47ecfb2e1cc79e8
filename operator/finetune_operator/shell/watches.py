"""kopf's part: watch jobs, runtimes, pods and Services, and mark the jobs that they touch.

Only event handlers are used. kopf's other handlers write annotations or finalizers to the job, which
GitOps tools show as drift.
"""

from collections.abc import Callable
from typing import Any

import kopf

from finetune_api import names
from finetune_operator.shell.cluster import JobKey


async def watch(job_changed: Callable[[JobKey], None], runtime_changed: Callable[[], None]) -> None:
    """Runs until SIGTERM or SIGINT, which kopf handles."""
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_via_client)

    @kopf.on.event(names.GROUP, names.VERSION, names.JOB_PLURAL, registry=registry)
    async def on_job(body: kopf.Body, **_: Any) -> None:
        job_changed(JobKey(body["metadata"]["namespace"], body["metadata"]["name"]))

    @kopf.on.event(names.GROUP, names.VERSION, names.RUNTIME_PLURAL, registry=registry)
    async def on_runtime(**_: Any) -> None:
        runtime_changed()

    @kopf.on.event("v1", "pods", registry=registry)
    @kopf.on.event("v1", "services", registry=registry)
    async def on_child(body: kopf.Body, **_: Any) -> None:
        if name := body["metadata"]["labels"].get(names.JOB_LABEL):
            job_changed(JobKey(body["metadata"]["namespace"], name))

    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # which spares the right to watch namespaces and CRDs
    for plural in ("pods", "services"):
        settings.watching.label_selectors["v1", plural] = names.JOB_UID_LABEL
    # Without an identity kopf looks up the user's name, and the image's UID has none.
    identity: Any = "finetune-operator"
    await kopf.operator(registry=registry, settings=settings, identity=identity, standalone=True, clusterwide=True)
