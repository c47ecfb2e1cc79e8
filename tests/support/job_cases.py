"""Jobs on which the CLI and the API server must agree. Each side has a test that runs them all."""

from jobs import DATA_VOLUME, pod_spec, trainer

QA = {"spec.recipe.task": "question-answering"}
TRAINING, DATA = "spec.recipe.training", "spec.recipe.data"

# name: (changes, what the refusal must mention)
INVALID = {
    "misspelt field": ({"spec.node": 2}, "spec.node"),
    "misspelt deep field": ({f"{TRAINING}.learningrate": 0.1}, f"{TRAINING}.learningrate"),
    "snake case": ({f"{TRAINING}.learning_rate": 0.1}, f"{TRAINING}.learning_rate"),
    "misspelt resources": ({"spec.resources.limit": {"cpu": 1}}, "spec.resources.limit"),
    "misspelt pod field": ({"spec.podTemplate": pod_spec(nodeSelectors={})}, "podTemplate.spec.nodeSelectors"),
    "misspelt container field": ({"spec.podTemplate": trainer(imag="x")}, "containers[0].imag"),
    "misspelt metadata": ({"metadata.label": {"a": "b"}}, "metadata.label"),
    "rendezvous field": ({"spec.podTemplate": pod_spec(hostname="x")}, "podTemplate.spec.hostname"),
    "no recipe": ({"spec.recipe": None}, "spec.recipe"),
    "no model": ({"spec.recipe.model": None}, "spec.recipe.model"),
    "empty model": ({"spec.recipe.model": ""}, "spec.recipe.model"),
    "unknown task": ({"spec.recipe.task": "translation"}, "spec.recipe.task"),
    "no nodes": ({"spec.nodes": 0}, "spec.nodes"),
    "too many nodes": ({"spec.nodes": 4097}, "spec.nodes"),
    "number in quotes": ({"spec.nodes": "2"}, "spec.nodes"),
    "boolean for a number": ({"spec.nodes": True}, "spec.nodes"),
    "processes as a word": ({"spec.processesPerNode": "all"}, "spec.processesPerNode"),
    "no processes": ({"spec.processesPerNode": 0}, "spec.processesPerNode"),
    "zero rate": ({f"{TRAINING}.learningRate": 0}, f"{TRAINING}.learningRate"),
    "whole fraction": ({f"{DATA}.evalFraction": 1}, f"{DATA}.evalFraction"),
    "negative column": ({f"{DATA}.columns.text": -1}, f"{DATA}.columns.text"),
    "epochs and steps": ({f"{TRAINING}.epochs": 3, f"{TRAINING}.maxSteps": 5}, "epochs or maxSteps"),
    "eval twice": ({f"{DATA}.eval": "/e.json", f"{DATA}.evalFraction": 0.1}, "eval or evalFraction"),
    "sample of no eval": ({f"{DATA}.maxEvalExamples": 5}, "maxEvalExamples needs"),
    "stride of another task": ({f"{TRAINING}.docStride": 8}, "training.docStride is only for"),
    "labels of another task": (QA | {f"{DATA}.labelNames": ["a", "b"]}, "data.labelNames is only for"),
    "column of another task": (QA | {f"{DATA}.columns.text": 0}, "data.columns.text is only for"),
    "long stride": (QA | {f"{TRAINING}.docStride": 64, f"{TRAINING}.maxLength": 64}, "docStride must be less"),
    "bucket output": ({"spec.output": "s3://bucket/run"}, "output cannot be a URL"),
    "hub data": ({f"{DATA}.train": "hf://owner/name"}, "train cannot be a URL"),
    "long name": ({"metadata.name": "a" * 64}, "metadata.name"),
    "capital name": ({"metadata.name": "Job"}, "metadata.name"),
    "bad quantity": ({"spec.resources.limits.memory": "12GB"}, "spec.resources.limits.memory"),
    "negative quantity": ({"spec.resources.limits.cpu": -1}, "spec.resources.limits.cpu"),
    "boolean quantity": ({"spec.resources.limits.cpu": True}, "spec.resources.limits.cpu"),
    "list quantity": ({"spec.resources.limits.cpu": [1]}, "spec.resources.limits.cpu"),
    "mapping quantity": ({"spec.resources.limits.cpu": {"a": 1}}, "spec.resources.limits.cpu"),
    "rendezvous variable": ({"spec.env": [{"name": "RANK", "value": "3"}]}, "spec.env[0]"),
    "rendezvous variable in the template": ({"spec.podTemplate": trainer(env=[{"name": "PET_NNODES"}])}, "env[0]"),
    "number as a value": ({"spec.env": [{"name": "A", "value": 1}]}, "spec.env[0].value"),
    "two values": ({"spec.env": [{"name": "A", "value": "1", "valueFrom": {}}]}, "value or valueFrom"),
    "relative mount": ({"spec.volumes": [DATA_VOLUME | {"mountPath": "data"}]}, "spec.volumes[0].mountPath"),
    "huge quantity": ({"spec.resources.limits.memory": 1e100}, "spec.resources.limits.memory"),
    "pasted space": ({"spec.image": "image\u00a0"}, "spec.image"),
    "path twice": ({"spec.volumes": [DATA_VOLUME, DATA_VOLUME | {"name": "b"}]}, "one mountPath twice"),
    "volume twice": ({"spec.volumes": [DATA_VOLUME, DATA_VOLUME]}, "spec.volumes"),
}

VALID = {
    "least": {},
    "longest name, with dots": {"metadata.name": "9." + "a" * 61},
    "quantities": {"spec.resources.limits": {"cpu": 0.5, "memory": "12Gi", "nvidia.com/gpu": 2}},
    "processes": {"spec.processesPerNode": 4},
    "only evaluates": {f"{TRAINING}.epochs": 0, f"{DATA}.evalFraction": 0.5},
    "columns": {f"{DATA}.columns": {"text": 0, "label": "class"}, f"{DATA}.positiveLabel": 1},
    "windows": QA | {f"{TRAINING}.docStride": 0, f"{TRAINING}.maxLength": 64},
    "parallelstore": {"spec.volumes": [DATA_VOLUME | {"parallelstore": {"cpuLimit": "0", "memoryLimit": 0}}]},
    "secret": {"spec.env": [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}]},
    "template": {"spec.podTemplate": pod_spec(tolerations=[{"operator": "Exists"}], hostPID=False)},
}
