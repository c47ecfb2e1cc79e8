"""Describes objects and all that they lead to, so that the live ones can be compared with those that a script makes.

Run as a program, it describes a script's. It imports nothing of ours, which could hide a difference.
"""

import contextlib
import dis
import importlib.machinery
import inspect
import json
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

# The image has these, also where they are installed here from a checkout.
OURS = ("finetune_api", "finetune_client", "finetune_operator", "finetune_trainer")
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, slice)
_SHOWN_BY_REPR = ("pathlib", "datetime", "decimal", "fractions", "re", "numpy", "torch", "typing", "uuid")
_DEFAULTS, _FIELDS = ("__defaults__", "__kwdefaults__"), "__pydantic_fields__"
_WRAPPED = ("__func__", "__wrapped__", "fget", "fset", "func", "args", "keywords", "default", "default_factory")


def is_installed(path: str) -> bool:
    is_standard = path.startswith("<frozen ") or Path(path).is_relative_to(sysconfig.get_path("stdlib"))
    return is_standard or not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from code_objects(constant) if isinstance(constant, CodeType) else ()


def closure(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            variables[name] = cell.cell_contents
    return variables


def snapshot(roots: Mapping[str, object], modules: Mapping[str, list[str]]) -> dict[str, str]:
    """By path, such as `train > CFG['lr']`. `modules` has the user's own, each with the attributes to describe."""
    found: dict[str, str] = {}
    seen: dict[int, tuple[str, object]] = {}
    waiting = deque([*roots.items(), *((name, sys.modules[name]) for name in modules)])
    while waiting:
        path, value = waiting.popleft()
        if id(value) in seen:  # a change through one name must show through the other
            first = seen[id(value)][0]
            found[path] = found[first] if inspect.isroutine(value) else f"the same object as {first}"
            continue
        found[path], children = _describe(value, modules)
        if (children or isinstance(value, list | dict | set)) and not isinstance(value, tuple):
            seen[id(value)] = path, value
        waiting += ((path + step, child) for step, child in children.items())
    return found


def _describe(value: Any, modules: Mapping[str, list[str]]) -> tuple[str, dict[str, object]]:
    kind, text, names = type(value), "an object", list[str]()
    children: dict[str, object] = {}
    if kind in _ATOMS or (kind.__module__.partition(".")[0] in _SHOWN_BY_REPR and not callable(value)):
        return re.sub(r" at 0x[0-9a-f]+>", ">", repr(value.tolist() if "tolist" in dir(kind) else value)), {}
    if isinstance(value, ModuleType):
        text, names = f"the module {value.__name__}", [n for n in modules.get(value.__name__, ()) if n in vars(value)]
    elif isinstance(value, FunctionType):
        text, children = _describe_function(value, is_whole=value.__globals__.get("__name__") in modules)
        # Libraries put private marks on each other's functions.
        names = [*_DEFAULTS, *(n for n in vars(value) if _is_users(value) or n[0] != "_" or n in _WRAPPED)]
    elif inspect.isclass(value) and _is_users(value):
        own = (
            n
            for n, m in vars(value).items()
            if not re.match(r"_.*_$|_abc_", n) or inspect.isfunction(m) or n == _FIELDS
        )
        text, names = "a class", ["__bases__", *own]
    elif inspect.isclass(value) or inspect.isbuiltin(value):
        text = value.__qualname__
    elif _is_users(kind) or kind.__name__.endswith(("Namespace", "Config", "Arguments")):
        state = (*getattr(value, "__dict__", ()), *getattr(kind, "__slots__", ()))
        names = ["__class__", *(name for name in state if name[:2] != "__")]
    else:
        is_setting = kind.__module__.startswith(("logging", "_io", "ipykernel"))  # those are not repeated in the job
        state = (*getattr(value, "__dict__", ()), *getattr(kind, "__slots__", ())) if not is_setting else ()
        text, names = f"a {kind.__name__}", [name for name in _WRAPPED if name in dir(value)]
        names += [name for name in state if name[0] != "_" and type(getattr(value, name, ...)) in _ATOMS]
    if isinstance(value, dict | MappingProxyType):
        children = {f"[{_short(key)}]".replace("...", str(n)): item for n, (key, item) in enumerate(value.items())}
        text += f" of {''.join(children)}"
    elif isinstance(value, list | tuple | deque):
        text, children = f"{text} of {len(value)}", {f"[{index}]": item for index, item in enumerate(value)}
    elif isinstance(value, set | frozenset):
        text += f" of {sorted(map(_short, value))}"
    state_of = vars(value) if inspect.isclass(value) else {}  # or a descriptor would run
    children |= {f".{name}": state_of.get(name, getattr(value, name, None)) for name in sorted(names)}
    return f"{text} with {sorted(names)}" if names else text, children


def _describe_function(function: FunctionType, *, is_whole: bool) -> tuple[str, dict[str, object]]:
    """A function that is cut out of its file gets other bytecode, but keeps its constants."""
    code = function.__code__
    steps = [step for inner in code_objects(code) for step in dis.get_instructions(inner) if _is_users(function)]
    read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    variables = {name: function.__globals__[name] for name in read & function.__globals__.keys()} | closure(function)
    body = [(step.opname, _short(step.argval)) for step in steps if is_whole]
    children = {f" > {name}": variables[name] for name in sorted(variables) if not re.match(r"__\w*__$|@", name)}
    if "@pytest_ar" not in function.__globals__ and not [*code_objects(code)][1:]:
        children[" > its constants"] = _short(code.co_consts)
    return f"a function of {code.co_varnames[: code.co_argcount]}{body or ''}", children


def _short(value: object) -> str:
    if isinstance(value, tuple | frozenset):
        return f"({', '.join((list if isinstance(value, tuple) else sorted)(map(_short, value)))})"
    return repr(value) if isinstance(value, _ATOMS) else "..."


def _is_users(value: type | FunctionType) -> bool:
    if str(value.__module__).partition(".")[0] in OURS:
        return False
    if isinstance(value, FunctionType):
        return not is_installed(value.__code__.co_filename)
    file = getattr(sys.modules.get(value.__module__), "__file__", None)
    return value.__module__ == "__main__" or bool(file and not is_installed(file))


if __name__ == "__main__":
    request = json.loads(Path(sys.argv[1]).read_bytes())
    sys.path[:], sys.argv, answer = request["path"], ["main.py"], Path(sys.argv[1])
    # The pod has no cached bytecode, which misses an edit of the same size within a second.
    loader: Any = importlib.machinery.SourceFileLoader
    loader.path_stats = lambda own, path, real=loader.path_stats: real(own, path if is_installed(path) else "")
    script = sys.modules["__main__"] = ModuleType("__main__")
    exec(compile(request["source"], "main.py", "exec"), vars(script))
    list(map(importlib.import_module, request["modules"]))
    made = {name: eval(expression, vars(script)) for name, expression in request["roots"].items()}
    answer.write_text(json.dumps(snapshot(made, request["modules"])))
