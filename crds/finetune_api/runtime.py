"""The FineTuneRuntime resource."""

from typing import Literal

from finetune_api.base import Metadata, Model, ShortText
from finetune_api.pod_template import Image, PodTemplate

Launcher = Literal["torchrun", "plain", "mpi", "mlx", "none"]
GangScheduling = Literal["coscheduling", "volcano"]


class RuntimeSpec(Model):
    image: Image
    """The trainer image."""
    launcher: Launcher = "torchrun"
    """How the bundled launcher starts a script: by `torchrun`, `mpi` or `mlx`, or `plain`. `none` is no launcher."""
    accelerator: ShortText | None = None
    """The resource that the image trains on, such as `nvidia.com/gpu`. Unset for the CPU."""
    default: bool = False
    """Chooses this runtime for jobs that ask for its accelerator and name no runtime."""
    gang_scheduling: GangScheduling | None = None
    """Gives each attempt a PodGroup for this scheduler, which then places all of its pods or none."""
    pod_template: PodTemplate | None = None
    """The pod that a job's own settings are merged over."""


class FineTuneRuntime(Model):
    """An image and a pod template that jobs run with. It belongs to the platform team."""

    api_version: Literal["finetune.dev/v1"]
    kind: Literal["FineTuneRuntime"]
    metadata: Metadata
    spec: RuntimeSpec
    """The image, and the pod around it."""
