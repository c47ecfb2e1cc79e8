"""Installs the job's hooks in a Python process of a script, and then runs the `sitecustomize` that this one hides."""

import importlib
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

importlib.import_module("finetune_hooks").install()
_hidden = PathFinder.find_spec("sitecustomize", [path for path in sys.path if Path(path) != Path(__file__).parent])
if _hidden and _hidden.loader:
    sys.modules["sitecustomize"] = module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules["sitecustomize"])
