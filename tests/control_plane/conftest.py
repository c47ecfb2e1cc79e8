import uuid

import pytest

from kube import SYSTEM, Operator, install, restricted_namespace


@pytest.fixture(scope="session", autouse=True)
def operator():
    # Pods that are bound to a node that does not exist are collected as garbage.
    restricted_namespace(SYSTEM).apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node"}})
    install()
    running = Operator()
    running.start()
    yield running
    assert running.stop() == 0
    running.check_log()


@pytest.fixture
def space():
    created = restricted_namespace(f"test-{uuid.uuid4().hex[:8]}")
    yield created
    created.kubectl("delete", "ftj", "--all", "--wait=false")


def pytest_collection_modifyitems(items):
    """After an outage of the API server, Kubernetes' own controllers back off for minutes, so those tests come last."""
    items.sort(key=lambda item: item.path.name == "test_resilience.py")
