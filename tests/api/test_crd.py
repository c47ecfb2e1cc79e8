import json

import pytest

from finetune_api.crd import definitions

JOB, RUNTIME = (crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"] for crd in definitions())


def fields(schema, path=""):
    for name, field in schema.get("items", schema).get("properties", {}).items():
        yield f"{path}.{name}", field
        yield from fields(field, f"{path}.{name}")


@pytest.mark.parametrize("schema", [JOB, RUNTIME], ids=["job", "runtime"])
def test_every_field_of_ours_has_its_own_description(schema):
    borrowed = [path for path, field in fields(schema) if field.get("description") == "As in a pod."]
    assert [path for path in borrowed if ".podTemplate." not in path] == []


def test_the_server_fills_in_no_recipe_field():
    defaults = {path: field["default"] for path, field in fields(JOB) if "default" in field}
    assert defaults == {
        ".spec.nodes": 1,
        ".spec.processesPerNode": "auto",
        ".spec.backoffLimit": 3,
        ".spec.startupDeadlineSeconds": 1800,
        ".spec.stallTimeoutSeconds": 1800,
        ".spec.terminationGracePeriodSeconds": 120,
        ".status": {"observedGeneration": -1},
    }


def test_the_crds_fit_a_client_side_apply():
    assert max(len(json.dumps(crd)) for crd in definitions()) < 262_144
