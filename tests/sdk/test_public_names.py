"""The names that the manual of a release showed. Programs use them, so none may go or change its arguments."""

import importlib
import inspect

import pytest

from finetune_client import Client
from finetune_client.cli import main

MODULES = {
    "finetune_api": "FineTuneJob FineTuneRuntime",
    "finetune_client": (
        "Client ClientError ClusterError Job JobFailed JobNotFound Node Runtime Unusable WaitTimedOut "
    ),
    "finetune_trainer": "output_folder report_checkpoint report_metrics report_progress report_result should_stop",
    "finetune_trainer.callback": "FineTuneCallback",
}
# Arguments in order, with `*` before those that are given by name.
CALLS = {
    "Client.__init__": "backend * namespace context kubeconfig volumes runtimes",
    "Client.delete_job": "name",
    "Client.download_model": "name destination",
    "Client.get_job": "name",
    "Client.get_job_logs": "name step follow",
    "Client.list_jobs": "runtime",
    "Client.list_runtimes": "",
    "Client.predict": "model * question context text text_pair trust_remote_code",
    "Client.resume": "name",
    "Client.run": "func * timeout",
    "Client.submit": "job",
    "Client.suspend": "name",
    "Client.train": (
        "func * recipe func_args packages_to_install num_nodes resources_per_node processes_per_node name "
        "output volumes env secrets runtime image tracking queue spec "
    ),
    "Client.wait_for_job_status": "name status timeout polling_interval",
    "finetune_trainer.output_folder": "",
    "finetune_trainer.report_checkpoint": "step",
    "finetune_trainer.report_metrics": "metrics step",
    "finetune_trainer.report_progress": "step total_steps * loss epoch tokens",
    "finetune_trainer.report_result": "metrics value",
    "finetune_trainer.should_stop": "",
}
ATTRIBUTES = {
    "Job": (
        "creation_timestamp message name nodes num_nodes progress reason resource restarts result runtime "
        "status traceback "
    ),
    "Node": "device device_count name pod_name status",
    "Runtime": "accelerator default image launcher name",
}
COMMANDS = {
    "init": "-o --output --force --task --column --header --no-header --model --name",
    "run": "--volume --runtime --json",
    "render": "--runtime --json",
    "predict": (
        "--question --context --text --text-pair --file --column --header --no-header --trust-remote-code --json "
    ),
    "completion": "",
    "submit": "--wait -n --namespace --context --kubeconfig --json",
    "list": "-n --namespace --context --kubeconfig --json",
    "get": "-n --namespace --context --kubeconfig --json",
    "logs": "--node -f --follow -n --namespace --context --kubeconfig --json",
    "wait": "--for --timeout -n --namespace --context --kubeconfig --json",
    "suspend": "-n --namespace --context --kubeconfig --json",
    "resume": "-n --namespace --context --kubeconfig --json",
    "delete": "-n --namespace --context --kubeconfig --json",
    "download": "-n --namespace --context --kubeconfig --json",
    "runtimes": "-n --namespace --context --kubeconfig --json",
}


def arguments_of(call):
    parameters = [p for p in inspect.signature(call).parameters.values() if p.name != "self"]
    return [
        [p.name for p in parameters if (p.kind == p.POSITIONAL_OR_KEYWORD) == by_place] for by_place in (True, False)
    ]


@pytest.mark.parametrize("name", MODULES)
def test_a_module_has_its_names(name):
    module = importlib.import_module(name)
    assert [each for each in MODULES[name].split() if each not in module.__all__ or not hasattr(module, each)] == []


@pytest.mark.parametrize("name", CALLS)
def test_a_call_takes_its_arguments(name):
    owner, _, attribute = name.partition(".")
    positional, by_name = arguments_of(
        getattr(Client if owner == "Client" else importlib.import_module(owner), attribute)
    )
    were_positional, _, were_by_name = CALLS[name].partition("*")
    assert positional[: len(were_positional.split())] == were_positional.split()
    assert set(were_by_name.split()) <= {*positional, *by_name}


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_a_result_has_its_attributes(name):
    kind = getattr(importlib.import_module("finetune_client"), name)
    assert set(ATTRIBUTES[name].split()) <= {*dir(kind), *kind.__dataclass_fields__}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_has_its_options(name):
    options = {
        flag for parameter in main.commands[name].params for flag in (*parameter.opts, *parameter.secondary_opts)
    }
    assert set(COMMANDS[name].split()) <= options
