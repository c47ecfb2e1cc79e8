"""Finds the source that made a function or a class: that very one, though its name may since have been reused."""

import __future__

import ast
import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from finetune_client.functions.names import Function, Statement
from finetune_client.functions.sources import Namespace, Source, Sources, is_installed

SourcesOf = Callable[[Namespace], Sources]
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


def of_callable(value: object, sources_of: SourcesOf) -> Definition | None:
    """`value` is a function, or whatever its decorators made of one."""
    layers = _layers(value)
    for inner in layers[1:]:
        found = _of_function(inner, sources_of)
        if found and _is_decorated_into(found, value, layers):
            return found
    found = _of_function(value, sources_of)
    if found and found.name and any(value is layer for layer in _layers(found.scope.get(found.name))[1:]):
        return Definition(value, found.source, found.node, found.sources, found.enclosed, decorated=False)
    return found


def of_class(cls: type, sources: Sources) -> Definition | None:
    """inspect.getsource needs a file, and takes the first class of that name in it."""
    methods = methods_of(cls)
    enclosed = _running_variables(cls.__qualname__, sources.namespace)
    for method in methods:
        enclosed |= _closure(method)
    for method in methods:
        for source in _sources_for(method.__code__, sources):
            for node in _classes(source.tree, cls.__qualname__):
                if node_of(method.__code__, node):
                    return Definition(cls, source, node, sources, enclosed)
    candidates = [
        Definition(cls, source, node, sources, enclosed)
        for source in sources.mentioning(cls.__name__)
        for node in reversed(list(_classes(source.tree, cls.__qualname__)))
    ]
    return min(candidates, key=lambda found: _differences(cls, found.node), default=None)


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
    return [
        layer
        for member in members
        for layer in _layers(member)
        if isinstance(layer, FunctionType) and layer.__code__.co_qualname.startswith(f"{cls.__qualname__}.")
    ]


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
    subject, node = definition.subject, definition.node
    if isinstance(subject, type) and isinstance(node, ast.ClassDef):
        written = {ast.unparse(line.target): line.annotation for line in node.body if isinstance(line, ast.AnnAssign)}
        texts = [name for name, annotation in inspect.get_annotations(subject).items() if isinstance(annotation, str)]
        if any(not isinstance(written.get(name), ast.Constant) for name in texts):
            return True
    functions = methods_of(subject) if isinstance(subject, type) else [subject]
    flags = (function.__code__.co_flags for function in functions if isinstance(function, FunctionType))
    return any(flag & __future__.annotations.compiler_flag for flag in flags)


def attributes_set_later(definition: Definition) -> dict[str, object]:
    """Such as `Config.epochs = 5`, in a later cell."""
    members = vars(definition.subject) if definition.name else {}
    return {
        node.attr: members[node.attr]
        for source in definition.sources.mentioning(f"{definition.name}.")
        for node in ast.walk(source.tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr in members
        if isinstance(node.value, ast.Name) and node.value.id == definition.name
    }


def _of_function(function: object, sources_of: SourcesOf) -> Definition | None:
    if not isinstance(function, FunctionType) or not is_users(function):
        return None
    code, sources = function.__code__, sources_of(function.__globals__)
    for source in _sources_for(code, sources):
        if node := node_of(code, source.tree):
            enclosed = _running_variables(code.co_qualname, function.__globals__) | _closure(function)
            return Definition(function, source, node, sources, enclosed)
    return None


def _sources_for(code: CodeType, sources: Sources) -> Iterator[Source]:
    if file := sources.file(code.co_filename):
        yield file
    elif code.co_filename.startswith("<timed "):  # %%time
        cells = list(sources.mentioning(code.co_name.strip("<>")))
        yield from sorted(cells, key=lambda cell: not _compiles_to(cell, code))


def _compiles_to(source: Source, code: CodeType) -> bool:
    def holds(outer: CodeType) -> bool:
        return outer == code or any(holds(inner) for inner in outer.co_consts if isinstance(inner, CodeType))

    try:
        return holds(compile(source.tree, code.co_filename, "exec"))
    except SyntaxError:
        return False


def _holds(body: ast.expr, code: CodeType) -> bool:
    """One line may have several lambdas."""
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return all(
        start <= (line, column) and (end_line, end_column) <= end
        for line, end_line, column, end_column in code.co_positions()
        if line and end_line and column is not None and end_column
    )


def _layers(value: object) -> list[object]:
    """The value, and the callables that it wraps."""
    layers, level = [value], [value]
    for _ in range(_MOST_WRAPPERS):
        held = {id(inner): inner for outer in level for inner in _held_by(outer) if callable(inner)}
        level = [inner for inner in held.values() if not any(inner is layer for layer in layers)]
        layers += level
    return layers


def _held_by(value: object) -> list[object]:
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if inspect.isclass(value) or not callable(value):
        return []
    closure: Namespace = _closure(value) if isinstance(value, FunctionType) else {}
    return [*getattr(value, "__dict__", {}).values(), *closure.values()]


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


def _closure(function: FunctionType) -> Namespace:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            variables[name] = cell.cell_contents
    return variables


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
        if isinstance(node, ast.ClassDef):
            if prefix + node.name == qualified_name:
                yield node
            yield from _classes(node, qualified_name, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _classes(node, qualified_name, f"{prefix}{node.name}.<locals>.")
        elif not isinstance(node, ast.expr):
            yield from _classes(node, qualified_name, prefix)


def _differences(cls: type, node: ast.AST) -> int:
    """A class with no methods has no line number, so it is told from its namesakes by its fields."""
    assert isinstance(node, ast.ClassDef)
    annotated = {ast.unparse(line.target) for line in node.body if isinstance(line, ast.AnnAssign)}
    count = len(annotated ^ set(inspect.get_annotations(cls)))
    count += sum(isinstance(line, ast.FunctionDef) and line.name not in vars(cls) for line in node.body)
    members = {**vars(cls), **{name: member.value for name, member in getattr(cls, "__members__", {}).items()}}
    for name, expression in fields_of(node).items():
        if name not in members:
            count += name not in annotated
        elif isinstance(expression, ast.Constant) and isinstance(members[name], int | float | str | None):
            count += expression.value != members[name]
    return count


def fields_of(node: ast.ClassDef) -> dict[str, ast.expr]:
    fields = {}
    for line in node.body:
        match line:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                fields[name] = value
    return fields
