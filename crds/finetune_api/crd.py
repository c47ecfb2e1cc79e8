"""Generates the CustomResourceDefinitions from the models."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from finetune_api import names
from finetune_api.base import JsonObject, Model, Record, Rule
from finetune_api.job import FineTuneJob, JobSpec
from finetune_api.runtime import FineTuneRuntime, RuntimeSpec

# The other defaults are only described: see recipe.py.
_STORED_DEFAULTS = (JobSpec, RuntimeSpec)


def _validations(rules: Sequence[Rule]) -> Iterator[JsonObject]:
    """Merges the rules that share a guard, since the API server evaluates every rule on each status update.

    The message of a merged rule is that of the first one that fails.
    """
    yield from ({"rule": rule.cel, "message": rule.message} for rule in rules if not rule.guard)
    for guard in dict.fromkeys(rule.guard for rule in rules if rule.guard):
        *others, last = guarded = [rule for rule in rules if rule.guard == guard]
        yield {
            "rule": f"!({guard}) || " + " && ".join(f"({rule.cel})" for rule in guarded),
            "messageExpression": "".join(f"!({r.cel}) ? {r.message!r} : " for r in others) + repr(last.message),
        }


class _WithRules(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result = super().model_schema(schema)
        model = schema["cls"]
        if model.rules:
            result["x-kubernetes-validations"] = list(_validations(model.rules))
        for field in result["properties"].values():
            # Only the parts of a pod go without a docstring.
            field["description"] = " ".join(field.get("description", "As in a pod.").split())
            default = field.pop("default", None)
            if default is not None and model in _STORED_DEFAULTS:
                field["default"] = default
            elif default is not None and not issubclass(model, Record):
                field["description"] += f" Default: {default}."
        return result


def _int_or_string(options: list[JsonObject]) -> JsonObject:
    merged = {key: value for option in options for key, value in option.items() if key != "type"}
    if "const" in merged:
        merged["pattern"] = f"^{merged.pop('const')}$"
    return {"x-kubernetes-int-or-string": True, **merged}


def _structural(schema: JsonObject, definitions: JsonObject) -> JsonObject:
    """Rewrites JSON Schema as the subset that Kubernetes takes: no references, unions or nulls."""
    schema = {key: value for key, value in schema.items() if key != "title"}
    if reference := schema.pop("$ref", None):
        return _structural(definitions[reference.rsplit("/", 1)[1]] | schema, definitions)
    if union := schema.pop("anyOf", None):
        options = [option for option in union if option.get("type") != "null"]
        return _structural((_int_or_string(options) if options[1:] else options[0]) | schema, definitions)
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if exclusive in schema:
            schema[bound], schema[exclusive] = schema[exclusive], True
    if "items" in schema:
        schema["items"] = _structural(schema["items"], definitions)
    if "properties" in schema:
        schema["properties"] = {name: _structural(field, definitions) for name, field in schema["properties"].items()}
    others = schema.pop("additionalProperties", False)
    if others is True:
        schema["x-kubernetes-preserve-unknown-fields"] = True
    elif others:
        schema["additionalProperties"] = _structural(others, definitions)
    return schema


def schema_of(model: type[Model]) -> JsonObject:
    generated = model.model_json_schema(schema_generator=_WithRules)
    definitions = generated.pop("$defs")
    schema = _structural(generated, definitions)
    schema["properties"] |= {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {"type": "object"},
    }
    schema["required"] = ["spec"]
    if status := schema["properties"].get("status"):
        status["default"] = {"observedGeneration": -1}  # or Flux and Helm take a job with no status for healthy
    return schema


def _column(name: str, kind: str, path: str, *, wide: bool = False) -> JsonObject:
    return {"name": name, "type": kind, "jsonPath": path} | ({"priority": 1} if wide else {})


def _definition(model: type[Model], plural: str, short_name: str, scope: str, **version: Any) -> JsonObject:
    kind = model.__name__
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{names.GROUP}",
            # Deleting a CRD deletes every job, so `helm uninstall` and Argo CD's pruning must leave it.
            "annotations": {"helm.sh/resource-policy": "keep", "argocd.argoproj.io/sync-options": "Prune=false"},
        },
        "spec": {
            "group": names.GROUP,
            "scope": scope,
            "names": {"kind": kind, "plural": plural, "singular": kind.lower(), "shortNames": [short_name]},
            "versions": [
                {
                    "name": names.VERSION,
                    "served": True,
                    "storage": True,
                    **version,
                    "schema": {"openAPIV3Schema": schema_of(model)},
                }
            ],
        },
    }


def definitions() -> list[JsonObject]:
    age = _column("Age", "date", ".metadata.creationTimestamp")
    job_columns = [
        _column("Phase", "string", ".status.phase"),
        _column("Nodes", "integer", ".spec.nodes"),
        _column("Progress", "string", ".status.progress.summary"),
        _column("Loss", "number", ".status.progress.loss"),
        _column("Restarts", "integer", ".status.restarts"),
        age,
        _column("Run", "string", ".status.run", wide=True),
        _column("Message", "string", '.status.conditions[?(@.type=="Running")].message', wide=True),
    ]
    runtime_columns = [
        _column("Image", "string", ".spec.image"),
        _column("Accelerator", "string", ".spec.accelerator"),
        _column("Default", "boolean", ".spec.default"),
        age,
    ]
    return [
        _definition(
            FineTuneJob,
            names.JOB_PLURAL,
            "ftj",
            "Namespaced",
            subresources={"status": {}},
            selectableFields=[{"jsonPath": ".status.phase"}],
            additionalPrinterColumns=job_columns,
        ),
        _definition(FineTuneRuntime, names.RUNTIME_PLURAL, "ftr", "Cluster", additionalPrinterColumns=runtime_columns),
    ]
