"""A run is one recipe or script with one `runId`. This names it, and says where its output and its logs are."""

import hashlib
import json
import re

from finetune_api.base import Model, Record

JOB_VARIABLE, RUN_VARIABLE = "$(FINETUNE_JOB)", "$(FINETUNE_RUN)"
LOGS_FOLDER = "logs"
CURVES_FORMAT = 1
# Within an output: the run, and then the pod's name, which ends with a digest of the job, the attempt and the node.
# Beside the log of node 0 are the `StoredCurves` of its attempt.
LOG_FILE = re.compile(
    rf"{LOGS_FOLDER}/[-a-z0-9]+/(?P<job>[-a-z0-9]+-[0-9a-f]{{6}})-a(?P<attempt>\d+)-n(?P<node>\d+)"
    r"\.(?P<kind>log|curves)"
)
# A shell's spellings would become a folder's literal name.
_VARIABLE = "[$][({A-Za-z_]"
_RUN_ID_CHARACTERS = 20

UNKNOWN_VARIABLE = f"can hold only the variables {JOB_VARIABLE} and {RUN_VARIABLE}, spelt just so"
KNOWN_VARIABLES_CEL = f"!self.replace('{JOB_VARIABLE}', '').replace('{RUN_VARIABLE}', '').matches('{_VARIABLE}')"


class StoredCurves(Record):
    """The metrics that one attempt has reported, downsampled to a bounded size."""

    format_version: int = CURVES_FORMAT
    start_time: float
    """Seconds since the epoch, which order the attempts also of several jobs."""
    curves: dict[str, list[tuple[int, float]]]
    """The steps and the values of each metric."""


def slug(text: str, longest: int) -> str:
    return re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")[:longest].rstrip("-")


def run_name(run_id: str | None, work: Model) -> str:
    """`work` is the recipe or the script. Defaults are left out, so that no later release renames a run."""
    digest = hashlib.sha256(json.dumps([run_id or "", work.as_written()], sort_keys=True).encode()).hexdigest()[:8]
    prefix = slug(run_id or "", _RUN_ID_CHARACTERS)
    return f"{prefix}-{digest}" if prefix else digest


def expand_output(output: str | None, job: str, run: str) -> str | None:
    return output and output.replace(JOB_VARIABLE, job).replace(RUN_VARIABLE, run)


def common_folder(output: str) -> str:
    """The folder that holds the outputs of all jobs and runs. Without a variable, that is the output itself."""
    fixed, variable, _ = output.partition("$(")
    return (fixed.rpartition("/")[0] if variable else fixed.rstrip("/")) or ("/" if output[0] == "/" else ".")


def has_unknown_variable(output: str | None) -> bool:
    return bool(re.search(_VARIABLE, expand_output(output, "", "") or ""))
