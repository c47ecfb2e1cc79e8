"""Turns one job and lists of values into an ordinary job for each combination."""

import hashlib
import itertools
import json
import math
from collections.abc import Sequence

from finetune_api import FineTuneJob, names
from finetune_api.base import JsonObject, is_bucket_url
from finetune_api.credentials import is_credential, redacted, redacted_json
from finetune_api.runs import JOB_VARIABLE, RUN_VARIABLE, common_folder, slug
from finetune_client.errors import Unusable
from finetune_client.job_input import as_created
from finetune_client.overrides import Override, overridden

MAX_JOBS = 64
Axis = Sequence[Override]
# What can change a result, besides the recipe or the script.
_OF_A_RECIPE = {"image", "runtime", "volumes", "env"}
_OF_A_SCRIPT = {*_OF_A_RECIPE, "secrets", "pod_template", "nodes", "processes_per_node", "resources"}
# With the digest, a name has at most 63 characters.
_LONGEST_STEM, _LONGEST_VALUES = 30, 25


def grid_name(job: FineTuneJob) -> str:
    """The value of the label that its jobs share."""
    return (job.metadata.generate_name or job.metadata.name)[:63].strip("-.")


def grid_jobs(job: FineTuneJob, axes: Sequence[Axis]) -> list[FineTuneJob]:
    """The last axis varies fastest. The same job and values always give the same names, and so the same outputs."""
    if (count := math.prod(map(len, axes))) > MAX_JOBS:
        sizes = " x ".join(str(len(axis)) for axis in axes)
        raise Unusable(f"The grid has {sizes} = {count:,} jobs, and may have {MAX_JOBS}. Try fewer values.")
    if not count:
        raise Unusable("Each path of a grid needs at least one value.")
    paths = [axis[0].path for axis in axes]
    if twice := [path for path in paths if paths.count(path) > 1]:
        raise Unusable(f"The grid has {twice[0]} twice. Give all of its values at once.")
    jobs: dict[str, tuple[FineTuneJob, str]] = {}
    for combination in itertools.product(*axes):
        settings = " ".join(map(str, combination))
        one = _job_for(job, combination, f"The job with {settings}")
        if (spec := json.dumps(one.spec.as_written(), sort_keys=True)) in jobs:
            raise Unusable(f"{jobs[spec][1]} and {settings} are the same job. Leave one out.")
        jobs[spec] = one, settings
    return [one for one, _ in jobs.values()]


def _job_for(job: FineTuneJob, combination: Sequence[Override], place: str) -> FineTuneJob:
    given = job.metadata.as_written()
    metadata = {field: given[field] for field in ("name", "namespace", "labels", "annotations") if field in given}
    metadata["labels"] = job.metadata.labels | {names.GRID_LABEL: grid_name(job)}
    document: JsonObject = job.as_written() | {
        "metadata": metadata,
        "spec": overridden(job.spec.as_written(), combination),
    }
    spec = as_created(document, place, in_one_line=True).spec
    values = sorted(((one.path, one.value) for one in combination), key=lambda pair: pair[0])
    # What is trained counts too, so that after an edit the grid's jobs stand beside the earlier ones.
    fields = _OF_A_RECIPE if spec.recipe else _OF_A_SCRIPT
    work = [values, spec.run_name(spec.run_id), spec.model_dump(mode="json", include=fields, exclude_defaults=True)]
    digest = hashlib.sha256(json.dumps(work, sort_keys=True).encode()).hexdigest()[:6]
    words = "-".join(_word(path, value) for path, value in values)
    parts = slug(grid_name(job), _LONGEST_STEM), slug(words, _LONGEST_VALUES), digest
    metadata["name"] = "-".join(filter(None, parts))
    return as_created(document | {"spec": _with_own_output(document["spec"])}, place, in_one_line=True)


def _word(path: str, value: object) -> str:
    """Of a path or a model, the last part says most."""
    if not isinstance(value, str):
        return json.dumps(redacted_json(value))
    is_secret = is_credential(path.removesuffix(".value").rpartition(".")[2], value) or redacted(value) != value
    return "" if is_secret else value.rstrip("/").rpartition("/")[2]


def _with_own_output(spec: JsonObject) -> JsonObject:
    """Also gives a recipe the cache through which the jobs share their tokenised data and the model's download."""
    changes = []
    if (output := spec.get("output")) and JOB_VARIABLE not in output:
        own = output.replace(RUN_VARIABLE, f"{JOB_VARIABLE}/{RUN_VARIABLE}", 1)
        output = own if own != output else f"{output.rstrip('/')}/{JOB_VARIABLE}"
        changes.append(Override.of("output", output))
    folders = [common_folder(output)] if output and not is_bucket_url(output) else []
    folders += [volume["mountPath"] for volume in spec.get("volumes", []) if not volume.get("readOnly")]
    if folders and "recipe" in spec and "cacheDir" not in spec["recipe"]["data"]:
        changes.append(Override.of("recipe.data.cacheDir", f"{folders[0].rstrip('/')}/.cache"))
    return overridden(spec, changes)
