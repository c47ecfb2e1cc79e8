"""Makes the script that calls a function."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence

from finetune_api.job import MAX_CODE_CHARACTERS, Script
from finetune_api.validation import InvalidResource, parse
from finetune_client.functions.definitions import is_users, of_callable
from finetune_client.functions.errors import Unportable, Use
from finetune_client.functions.expressions import call
from finetune_client.functions.program import Program
from finetune_client.functions.sources import Namespace, Sources, own_files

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
    program = Program(_home_of(function))
    entry = program.expression(function, Use(name))
    values = {key: program.expression(value, Use(f"The argument {key}")) for key, value in arguments.items()}
    calling = call(entry, [], values, margin="    ")
    if inspect.iscoroutinefunction(function):
        calling = f"{program.expression(asyncio.run, Use(name))}({calling})"
    source = f"{program.text()}\n\n\n{_ENDING.format(call=calling)}"
    files = own_files(source, packages)
    sizes = program.sizes() | {f"the argument {key}": len(text) for key, text in values.items()}
    _check_size(name, source, files, sizes)
    try:
        fields = {"source": source, "files": files, "packages": list(packages)}
        return parse(Script, {field: value for field, value in fields.items() if value})
    except InvalidResource as error:
        with_files = f" with {', '.join(files)}" if files else ""
        raise Unportable(f"{name} cannot be sent to the job{with_files}: {error}") from None


def _home_of(function: object) -> Namespace:
    while isinstance(function, functools.partial):
        function = function.func
    if definition := of_callable(function, Sources):
        return definition.sources.namespace
    return getattr(function, "__globals__", {}) if is_users(function) else {}


def _check_call(function: Callable[..., object], name: str, arguments: Mapping[str, object]) -> None:
    if not isinstance(arguments, Mapping) or not all(isinstance(key, str) for key in arguments):
        raise Unportable(f"The arguments of {name} must be a dict from the names of its parameters to their values.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise Unportable(f"{name} has a yield, so calling it would run none of it. Return its result.")
    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-in functions have none
        return
    try:
        if inspect.isfunction(function) and hasattr(function, "__wrapped__"):
            # A decorator may take arguments of its own, and may supply others.
            outer = inspect.signature(function, follow_wrapped=False)
            outer.bind(**arguments)
            signature.bind_partial(**{key: None for key in arguments if key not in outer.parameters})
        else:
            signature.bind_partial(**arguments)  # a misspelt name says more than the missing one
            signature.bind(**arguments)
    except TypeError as error:
        raise Unportable(f"The arguments do not fit {name}({', '.join(signature.parameters)}): {error}.") from None


def _check_size(name: str, source: str, files: Mapping[str, str], sizes: dict[str, int]) -> None:
    total = len(source) + sum(map(len, files.values()))
    if total > MAX_CODE_CHARACTERS:
        sizes = sizes | {file: len(text) for file, text in files.items()}
        largest = ", ".join(f"{part} ({sizes[part]:,})" for part in sorted(sizes, key=lambda part: -sizes[part])[:3])
        raise Unportable(
            f"{name} and what it uses have {total:,} characters, and a job holds {MAX_CODE_CHARACTERS:,}. "
            f"The largest: {largest}. Put data on a volume or in a bucket, and code in a package or an image."
        )
