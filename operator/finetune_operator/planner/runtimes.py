"""Chooses the runtime of a job."""

import re
from collections.abc import Sequence

from finetune_api import FineTuneRuntime
from finetune_api.job import JobSpec
from finetune_api.names import TRAINER_CONTAINER
from finetune_api.quantity import Quantity, parse_quantity
from finetune_api.status import RecordedRuntime
from finetune_operator.planner.reasons import RUNTIME_UNUSABLE, Blocked

# Known by name too, so that a GPU with no runtime is an error and not a job on the CPU.
_ACCELERATOR = re.compile(r"^gpu\b|[/.-](v?gpu|tpu|mig-|neuron|gaudi)|^nvidia\.com/(?!.*(nic|rdma|hostdev))")


def choose_runtime(
    spec: JobSpec, runtimes: Sequence[FineTuneRuntime], recorded: RecordedRuntime | None
) -> RecordedRuntime:
    offered = {runtime.spec.accelerator for runtime in runtimes}
    if recorded:
        offered.add(recorded.spec.get("accelerator"))
    accelerator = _requested_accelerator(spec, offered)
    request = f"{spec.runtime or 'the default runtime'} for {accelerator or 'cpu'}"
    if recorded and recorded.pinned and recorded.request == request:
        return recorded
    runtime = _named(spec.runtime, runtimes) if spec.runtime else _default(accelerator, runtimes)
    if accelerator and runtime.spec.accelerator != accelerator:
        raise Blocked(
            RUNTIME_UNUSABLE,
            f"The job asks for {accelerator}, but the runtime {runtime.metadata.name} trains on "
            f"{runtime.spec.accelerator or 'the CPU'}. Name another in spec.runtime, or leave it out.",
        )
    return RecordedRuntime(name=runtime.metadata.name, request=request, spec=runtime.spec.as_written())


def _requested_accelerator(spec: JobSpec, offered: set[str | None]) -> str | None:
    pod = spec.pod_template and spec.pod_template.spec
    containers = (pod and pod.containers) or []
    amounts: dict[str, Quantity] = {}
    for resources in [*(c.resources for c in containers if c.name == TRAINER_CONTAINER), spec.resources]:
        if resources:
            amounts |= (resources.requests or {}) | (resources.limits or {})
    wanted = sorted(
        name
        for name, amount in amounts.items()
        if (name in offered or _ACCELERATOR.search(name)) and parse_quantity(amount) > 0
    )
    if len(wanted) > 1:
        raise Blocked(RUNTIME_UNUSABLE, f"The job asks for {' and '.join(wanted)}, but it can use one kind.")
    return wanted[0] if wanted else None


def _named(name: str, runtimes: Sequence[FineTuneRuntime]) -> FineTuneRuntime:
    by_name = {runtime.metadata.name: runtime for runtime in runtimes}
    if name not in by_name:
        known = ", ".join(sorted(by_name)) or "none"
        raise Blocked(RUNTIME_UNUSABLE, f"spec.runtime: there is no FineTuneRuntime {name} (known: {known}).")
    return by_name[name]


def _default(accelerator: str | None, runtimes: Sequence[FineTuneRuntime]) -> FineTuneRuntime:
    defaults = [r for r in runtimes if r.spec.default and r.spec.accelerator == accelerator]
    device = accelerator or "the CPU"
    if not defaults:
        raise Blocked(
            RUNTIME_UNUSABLE,
            f"No FineTuneRuntime is the default for {device}. Add one, or name one in spec.runtime.",
        )
    if len(defaults) > 1:
        rivals = " and ".join(sorted(runtime.metadata.name for runtime in defaults))
        raise Blocked(
            RUNTIME_UNUSABLE,
            f"The runtimes {rivals} are each the default for {device}. Name one in spec.runtime.",
        )
    return defaults[0]
