"""Which runtimes a starting operator writes and deletes."""

import json

import pytest

from finetune_api.validation import InvalidResource, parse
from finetune_operator.controller.config import Config, decide, load_config
from jobs import trainer

OURS = {"annotations": {"finetune.dev/release": "default/finetune-operator"}}
OF_ANOTHER_RELEASE = {"annotations": {"finetune.dev/release": "other/finetune-operator"}}
BY_HAND = {"managedFields": [{"manager": "kubectl"}]}
WANTED, OFF = {"runtimeSpecs": {"own": {"image": "own:2"}}}, {"disabledRuntimes": ["own"]}


@pytest.mark.parametrize(
    ("config", "stored", "applied", "deleted", "warning"),
    [
        (WANTED, None, 1, 0, None),
        (WANTED, OURS, 1, 0, None),
        (WANTED, OF_ANOTHER_RELEASE, 0, 0, "this release did not write it"),
        (WANTED, BY_HAND, 0, 0, "this release did not write it"),
        (OFF, None, 0, 0, None),
        (OFF, OURS, 0, 1, None),
        (OFF, OF_ANOTHER_RELEASE, 0, 0, None),
        (OFF, BY_HAND, 0, 0, None),
        ({}, OURS, 0, 0, "runtimes.own.enabled: false deletes it"),
        ({}, BY_HAND, 0, 0, None),
    ],
)
def test_only_the_releases_own_runtimes_are_touched(config, stored, applied, deleted, warning):
    changes = decide(parse(Config, config), [{"metadata": stored | {"name": "own"}}] if stored else [])
    assert [runtime["metadata"] for runtime in changes.apply] == [OURS | {"name": "own"}] * applied
    assert [metadata["name"] for metadata in changes.delete] == ["own"] * deleted
    assert [warning in text for text in changes.warnings] == ([True] if warning else [])


def test_a_runtime_that_only_the_operator_can_fault_is_named(tmp_path):
    spec = {"image": "own:1", "podTemplate": trainer(env=[{"name": "RANK", "value": "0"}])}
    (tmp_path / "config.yaml").write_text(json.dumps({"runtimeSpecs": {"own": spec}}))
    with pytest.raises(InvalidResource, match=r"the runtime own: .*one that the operator sets"):
        load_config(tmp_path / "config.yaml")
