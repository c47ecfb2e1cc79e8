"""The objects that the operator would create for a job."""

from collections.abc import Callable

import yaml

from finetune_client.errors import Unusable
from finetune_client.job_file import JobFile
from finetune_operator.planner.blueprint import draw_blueprint
from finetune_operator.planner.objects import build_pod, build_service
from finetune_operator.planner.policy import Policy
from finetune_operator.planner.reasons import Blocked


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if _is_safe_bare(text) else '"')


def _is_safe_bare(text: str) -> bool:
    """PyYAML would leave `2e-5` and `y` bare, which kubectl reads as a number and a boolean."""
    return (text[:1].isalpha() or text.startswith("/")) and text.lower() not in ("y", "n")


_Dumper.add_representer(str, _Dumper.represent_text)


def render(file: JobFile, warn: Callable[[str], None]) -> str:
    job = file.job
    try:
        blueprint = draw_blueprint(job.spec, file.runtimes, None, None)
    except Blocked as blocked:
        raise Unusable(f"{file.name}: {blocked.message}") from None
    try:
        draw_blueprint(job.spec, file.runtimes, None, Policy())
    except Blocked as blocked:
        warn(f"An operator with the chart's default values would refuse this. {blocked.message}")
    objects = [build_service(job), *(build_pod(job, blueprint, 1, node) for node in range(job.spec.nodes))]
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)
