"""What the client takes from the operator: the planner, to render a job's pods and to run them as local processes."""

# ruff: noqa: F401
# mypy: implicit-reexport

from finetune_operator.planner import reasons
from finetune_operator.planner import status as transitions
from finetune_operator.planner.observation import Exit, Launcher, Observation, Pod, Report
from finetune_operator.planner.plan import plan
from finetune_operator.planner.pod_spec import check_new_run, choose_runtime, resolve_pod_spec
from finetune_operator.planner.reasons import Blocked
from finetune_operator.pods.environment import set_token, token_of, written_by_people
from finetune_operator.pods.manifests import build_pod, build_pod_group, build_service
from finetune_operator.pods.naming import name_prefix, node_name, pod_suffix
from finetune_operator.pods.template import (
    ResolvedPodSpec,
    claims_layer,
    job_template,
    mount_of,
    runtime_template,
    trainer_of,
)
from finetune_operator.policy.allow import Policy
