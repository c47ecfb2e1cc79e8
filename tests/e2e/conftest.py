import uuid

import pytest

from kube import RELEASE, SYSTEM, check_operator_pods, helm, install_pods, restricted_namespace
from workbench import Workbench


@pytest.fixture(scope="session")
def _chart():
    # Creating the namespace fails on a cluster that has the operator already, before anything is changed.
    system = restricted_namespace(SYSTEM)
    try:
        install_pods("install")
        yield
        check_operator_pods()
    finally:
        helm("uninstall", RELEASE, "--ignore-not-found")
        system.kubectl("delete", "namespace", SYSTEM, "--wait=false")


@pytest.fixture(scope="session")
def _workbench(_chart, tiny):
    space = restricted_namespace(f"finetune-test-{uuid.uuid4().hex[:8]}")
    try:
        yield Workbench(space.name, tiny)
    finally:
        space.kubectl("delete", "namespace", space.name, "--wait=false")


@pytest.fixture
def bench(_workbench):
    yield _workbench
    print(_workbench.report())  # shown if the test failed
    _workbench.clear()
