"""Makes the script that calls a function, and checks it against the live objects that it was made from."""

import ast
import asyncio
import inspect
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from finetune_api.credentials import credential_in, redacted
from finetune_api.job import MAX_CODE_CHARACTERS, Script
from finetune_api.validation import InvalidResource, parse
from finetune_client.functions import snapshot
from finetune_client.functions.definitions import home_of
from finetune_client.functions.errors import Unportable, Use
from finetune_client.functions.expressions import call
from finetune_client.functions.program import Program
from finetune_client.functions.sources import Source, own_files

_ENDING = """\
if __name__ == "__main__":
    import finetune_trainer

    finetune_trainer.report_result(value={call})
"""


def pack(function: Callable[..., object], arguments: Mapping[str, object], packages: Sequence[str] = ()) -> Script:
    """Returns a script that calls `function(**arguments)` and reports what it returns, or raises Unportable."""
    if not callable(function) or inspect.isclass(function):
        raise Unportable(f"A function is needed, not a {type(function).__name__}: pass `train`, and not `train()`.")
    if isinstance(packages, str):
        raise Unportable(f"The packages must be a list, such as [{packages!r}].")
    name = getattr(function, "__name__", "the function")
    _check_call(function, name, arguments)
    program = Program(home_of(function))
    entry = program.expression(function, Use(name))
    values = {key: program.expression(value, Use(f"The argument {key}")) for key, value in arguments.items()}
    calling = call(entry, [], values, margin="    ")
    if inspect.iscoroutinefunction(function):
        calling = f"{program.expression(asyncio.run, Use(name))}({calling})"
    definitions = program.text()
    source = f"{definitions}\n\n\n{_ENDING.format(call=calling)}"
    files = own_files(source, packages)
    sizes = {own: len(text) for own, (text, _) in program.definitions().items()}
    sizes |= {f"the argument {key}": len(text) for key, text in values.items()}
    sizes |= {file: len(text) for file, text in files.items()}
    if (total := len(source) + sum(map(len, files.values()))) > MAX_CODE_CHARACTERS:
        largest = ", ".join(f"{part} ({sizes[part]:,})" for part in sorted(sizes, key=lambda part: -sizes[part])[:3])
        raise Unportable(
            f"{name} and what it uses have {total:,} characters, and a job holds {MAX_CODE_CHARACTERS:,}. "
            f"The largest: {largest}. Put data on a volume or in a bucket, and code in a package or an image."
        )
    try:
        fields = {"source": source, "files": files, "packages": list(packages)}
        script = parse(Script, {field: value for field, value in fields.items() if value})
    except InvalidResource as error:
        with_files = f" with {', '.join(files)}" if files else ""
        raise Unportable(f"{name} cannot be sent to the job{with_files}: {error}") from None
    for file, text in {"": definitions, **files}.items():
        if found := credential_in(text):
            raise Unportable(
                f"{found[0]}{file and f' in {file}, line {found[1]},'} holds a credential, and whoever can see the job "
                "could read it. Put it in a Secret, name that in secrets=, and read os.environ inside the function."
            )
    roots = {own: (own, value) for own, (_, value) in program.definitions().items()} | {name: (entry, function)}
    roots |= {f"The argument {key}": (values[key], value) for key, value in arguments.items()}
    _check_state(definitions, files, roots)
    return script


def _check_call(function: Callable[..., object], name: str, arguments: Mapping[str, object]) -> None:
    if not isinstance(arguments, Mapping) or not all(isinstance(key, str) for key in arguments):
        raise Unportable(f"The arguments of {name} must be a dict from the names of its parameters to their values.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise Unportable(f"{name} has a yield, so calling it would run none of it. Return its result.")
    try:
        signature = inspect.signature(function)
        if inspect.isfunction(function) and hasattr(function, "__wrapped__"):
            # A decorator may take arguments of its own, and may supply others.
            outer = inspect.signature(function, follow_wrapped=False)
            outer.bind(**arguments)
            signature.bind_partial(**{key: None for key in arguments if key not in outer.parameters})
        else:
            signature.bind_partial(**arguments)  # a misspelt name says more than the missing one
            signature.bind(**arguments)
    except ValueError:  # some built-in functions have no signature
        return
    except TypeError as error:
        raise Unportable(f"The arguments do not fit {name}({', '.join(signature.parameters)}): {error}.") from None


def _check_state(source: str, files: Mapping[str, str], roots: Mapping[str, tuple[str, object]]) -> None:
    """Runs the definitions in a new process. `roots` has the script's expression for each live object, by its name."""
    modules = _read_attributes(source, files)
    live = snapshot.snapshot({name: value for name, (_, value) in roots.items()}, modules)
    expressions = {name: expression for name, (expression, _) in roots.items()}
    request = {"source": source, "roots": expressions, "modules": modules, "path": list(map(str, sys.path))}
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "snapshot.json")).write_text(json.dumps(request))
        command = [sys.executable, "-B", "-P", snapshot.__file__, str(file)]
        try:
            subprocess.run(command, input=b"", capture_output=True, timeout=300, check=True)
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            cause = redacted((error.stderr or str(error).encode()).decode(errors="replace").strip().rpartition("\n")[2])
            raise Unportable(f"What the function uses cannot be defined in a new process: {cause}") from None
        made = json.loads(file.read_bytes())
    for path, here in live.items():
        if (there := made.get(path, here)) != here:
            values = f": {here} here, and {there} there" if len(here + there) < 200 else ""
            cause = "It, or a name in its definition, has changed since it was defined, or differs at each import."
            advice = "Run its cell or reload its module again, or set it inside the function, or pass it in func_args."
            raise Unportable(redacted(f"{path} would be different in the job{values}. {cause} {advice}"))


def _read_attributes(source: str, files: Mapping[str, str]) -> dict[str, list[str]]:
    """For each of the user's modules that is loaded here, the attributes that any of the code may read."""
    nodes = {file: list(ast.walk(Source(text).tree)) for file, text in {"": source, **files}.items()}
    read = {getattr(node, "attr", None) for of in nodes.values() for node in of}
    read |= {node.name for of in nodes.values() for node in of if isinstance(node, ast.alias)}
    reads_any = re.search(r"\b(getattr|vars)\(|__dict__", "".join([source, *files.values()]))
    found = {}
    for file in files:
        if module := sys.modules.get(name := file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")):
            own = {n.id for n in nodes[file] if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
            found[name] = [key for key in sorted(vars(module)) if key[:2] != "__" and (reads_any or key in read | own)]
    return found
