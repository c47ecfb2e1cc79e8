"""Finds the source that made a function or a class: that very one, though its name may since have been reused."""

import __future__

import ast
import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import CodeType, FunctionType
from typing import Any, ForwardRef

from finetune_client.functions.names import Function, Statement, fields_of
from finetune_client.functions.snapshot import closure, code_objects, is_installed
from finetune_client.functions.sources import Namespace, Source, Sources

_MOST_WRAPPERS = 6


@dataclass(frozen=True)
class Definition:
    subject: object
    """The class, or the function beneath its decorators."""
    source: Source
    node: Statement | ast.expr
    sources: Sources
    enclosed: Namespace
    """The variables of the functions around it."""
    decorated: bool = True

    @property
    def name(self) -> str | None:
        return None if isinstance(self.node, ast.expr) else self.node.name

    @property
    def scope(self) -> Namespace:
        return self.sources.namespace | self.enclosed


def is_users(function: object) -> bool:
    return isinstance(function, FunctionType) and not is_installed(function.__code__.co_filename)


def home_of(function: object) -> Namespace:
    while isinstance(function, functools.partial):
        function = function.func
    found = of_callable(function)
    return found.sources.namespace if found else getattr(function, "__globals__", {}) if is_users(function) else {}


def of_callable(value: object) -> Definition | None:
    """`value` is a function, or whatever its decorators made of one."""
    layers = _layers(value)
    for inner in layers[1:]:
        found = _of_function(inner)
        if found and _is_decorated_into(found, value, layers):
            return found
    found = _of_function(value)
    if found and found.name and any(value is layer for layer in _layers(found.scope.get(found.name))[1:]):
        return replace(found, decorated=False)
    return found


def of_class(cls: type, sources: Sources) -> Definition | None:
    """inspect.getsource needs a file, and takes the first class of that name in it."""
    methods = methods_of(cls)
    enclosed = _running_variables(cls.__qualname__, sources.namespace)
    for method in methods:
        enclosed |= closure(method)
    for method in methods:
        for source in _sources_for(method.__code__, sources):
            for node in _classes(source.tree, cls.__qualname__):
                if node_of(method.__code__, node):
                    return Definition(cls, source, node, sources, enclosed)
    # A class with no methods has no line number, so the newest definition with its fields is taken.
    for source in () if methods else sources.mentioning(cls.__name__):
        for node in reversed(list(_classes(source.tree, cls.__qualname__))):
            annotated = [ast.unparse(line.target) for line in node.body if isinstance(line, ast.AnnAssign)]
            if annotated == list(inspect.get_annotations(cls)) and fields_of(node).keys() <= {*dir(cls), *annotated}:
                return Definition(cls, source, node, sources, enclosed)
    return None


def of_assignment(name: str, value: object, sources: Sources) -> Definition | None:
    """For a type that an expression made, as `namedtuple(...)` and `list[int]` do."""
    for source in sources.mentioning(name):
        for node in reversed(source.tree.body):
            match node:
                case ast.Assign([ast.Name(target)], made) | ast.AnnAssign(ast.Name(target), _, ast.expr() as made):
                    if target == name:
                        return Definition(value, source, made, sources, {})
    return None


def methods_of(cls: type) -> list[FunctionType]:
    members = [member.fget if isinstance(member, property) else member for member in vars(cls).values()]
    functions = [layer for member in members for layer in _layers(member) if isinstance(layer, FunctionType)]
    return [function for function in functions if function.__code__.co_qualname.startswith(f"{cls.__qualname__}.")]


def node_of(code: CodeType, tree: ast.AST) -> Function | None:
    found: list[Function] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            if code.co_name == "<lambda>" and node.lineno == code.co_firstlineno and _holds(node.body, code):
                found.append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == code.co_name:
            first = node.decorator_list[0] if node.decorator_list else node
            if first.lineno == code.co_firstlineno:
                found.append(node)
    return found[-1] if found else None  # of nested lambdas, the innermost


def has_postponed_annotations(definition: Definition) -> bool:
    """Whether `from __future__ import annotations` was in force, which in a notebook an earlier cell may have said."""
    subject = definition.subject
    if inspect.isclass(subject) and (annotations := inspect.get_annotations(subject).values()):
        return all(isinstance(annotation, str | ForwardRef) for annotation in annotations)
    functions = methods_of(subject) if inspect.isclass(subject) else [subject]
    return any(f.__code__.co_flags & __future__.annotations.compiler_flag for f in functions if inspect.isfunction(f))


def _of_function(function: object) -> Definition | None:
    if not isinstance(function, FunctionType) or not is_users(function):
        return None
    code, sources = function.__code__, Sources(function.__globals__)
    for source in _sources_for(code, sources):
        if node := node_of(code, source.tree):
            enclosed = _running_variables(code.co_qualname, function.__globals__) | closure(function)
            return Definition(function, source, node, sources, enclosed)
    return None


def _sources_for(code: CodeType, sources: Sources) -> Iterator[Source]:
    """A file counts only while it still holds the code that is loaded. pytest rewrites the code of a test."""
    if file := sources.file(code.co_filename):
        is_file = code.co_filename == sources.namespace.get("__file__") and "@pytest_ar" not in sources.namespace
        yield from [file] if not is_file or _compiles_to(file, code) else []
    elif code.co_filename.startswith("<timed "):  # %%time
        cells = list(sources.mentioning(code.co_name.strip("<>")))
        yield from sorted(cells, key=lambda cell: not _compiles_to(cell, code))


def _compiles_to(source: Source, code: CodeType) -> bool:
    with contextlib.suppress(SyntaxError):
        return code in code_objects(compile(source.tree, code.co_filename, "exec", dont_inherit=True))
    return False


def _holds(body: ast.expr, code: CodeType) -> bool:
    """One line may have several lambdas."""
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return all(
        start <= (line, column) and (end_line, end_column) <= end
        for line, end_line, column, end_column in code.co_positions()
        if line and end_line and column is not None and end_column
    )


def _layers(value: object, depth: int = _MOST_WRAPPERS) -> list[object]:
    """The value, and the callables that it wraps."""
    held = [value.__func__] if isinstance(value, staticmethod | classmethod) else []
    if callable(value) and not inspect.isclass(value):
        held += [
            *getattr(value, "__dict__", {}).values(),
            *(closure(value).values() if inspect.isfunction(value) else ()),
        ]
    inner = (layer for one in held if depth and callable(one) for layer in _layers(one, depth - 1))
    return list({id(layer): layer for layer in (value, *inner)}.values())


def _is_decorated_into(inner: Definition, value: object, layers: list[object]) -> bool:
    if isinstance(inner.node, ast.expr) or not inner.node.decorator_list:
        return False
    bound = inner.scope.get(inner.node.name)
    if any(bound is layer for layer in layers):
        return bound is value
    # The name has gone, or now means a later definition.
    maker = value.__code__.co_qualname.partition(".<locals>")[0] if isinstance(value, FunctionType) else None
    outermost = ast.unparse(inner.node.decorator_list[0]).partition("(")[0].rpartition(".")[2]
    return maker == outermost or (callable(value) and inspect.unwrap(value) is inner.subject)


def _running_variables(qualified_name: str, namespace: Namespace) -> Namespace:
    """No closure keeps what decorators and annotations name, but the function around them may still be running."""
    variables: Namespace = {}
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_globals is namespace and qualified_name.startswith(f"{frame.f_code.co_qualname}.<locals>."):
            variables = dict(frame.f_locals) | variables
    return variables


def _classes(tree: ast.AST, qualified_name: str, prefix: str = "") -> Iterator[ast.ClassDef]:
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.ClassDef) and prefix + node.name == qualified_name:
            yield node
        step = node.name + ("." if type(node) is ast.ClassDef else ".<locals>.") if isinstance(node, Statement) else ""
        yield from () if isinstance(node, ast.expr) else _classes(node, qualified_name, prefix + step)


def changed_attributes(definition: Definition) -> Namespace:
    """Of a class, as after `Config.epochs = 5`. A call is left to the pod, since it may ask whether there is a GPU."""
    written = {name: ast.unparse(value) for name, value in fields_of(definition.node).items()}
    members = vars(definition.subject) if isinstance(definition.node, ast.ClassDef) else {}
    kept = {name for name, text in written.items() if re.search(r"\w\(", text) or text == repr(members.get(name))}
    return {name: value for name, value in members.items() if name[0] != "_" and name not in kept}
