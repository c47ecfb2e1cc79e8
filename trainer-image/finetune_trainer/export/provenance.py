"""What made a model: its data, its base model, its image and libraries, and its job."""

from importlib.metadata import version

from finetune_api.base import JsonObject
from finetune_api.credentials import HIDDEN, is_credential, redacted_json
from finetune_api.names import RELEASE
from finetune_api.recipe import Recipe
from finetune_trainer.storage.hub import Repository
from finetune_trainer.training.origin import Origin
from finetune_trainer.training.preparation import Summary

_LIBRARIES = ("torch", "transformers", "tokenizers", "safetensors", "pyarrow")


def provenance_of(job: JsonObject, recipe: Recipe, data: Summary, origin: Origin, weights_digest: str) -> JsonObject:
    """`job` has the job's name and run, and what the operator adds: the image, the labels and the annotations."""
    commits = dict(origin.commits)
    commit = commits.pop(str(Repository("model", recipe.model, recipe.revision)), None)
    metadata = {
        kind: {key: HIDDEN if is_credential(key, value) else value for key, value in job.get(kind, {}).items()}
        for kind in ("labels", "annotations")
    }
    libraries = list(_LIBRARIES)
    if recipe.lora:
        libraries.append("peft")
    if recipe.quantization:
        libraries.append("bitsandbytes")
    facts = {
        "job": _stated(job | metadata | {"image": None}),
        "image": job.get("image"),
        "baseModel": _stated({"name": recipe.model, "commit": commit, "weightsDigest": weights_digest}),
        "data": [file.to_json() for file in data.files],
        "dataCommits": {name.removeprefix("datasets/").rstrip("@"): commit for name, commit in commits.items()},
        "libraries": {"finetune-operator": RELEASE} | {name: version(name) for name in libraries},
    }
    hidden: JsonObject = redacted_json(_stated(facts))
    return hidden


def _stated(facts: JsonObject) -> JsonObject:
    return {name: value for name, value in facts.items() if value}
