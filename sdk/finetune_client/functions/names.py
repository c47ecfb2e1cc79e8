"""Reads source statements: which outside names they use and when, and their text with its comments."""

import ast
import re
import symtable
from collections.abc import Callable, Mapping
from dataclasses import dataclass

POSTPONED_ANNOTATIONS = "from __future__ import annotations"
_COMPREHENSIONS = ("listcomp", "setcomp", "dictcomp", "genexpr")
# Every module has its own.
_MODULE_NAMES = {"__name__", "__file__", "__doc__", "__spec__", "__package__", "__annotations__", "__builtins__"}
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Statement = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_HEAD = re.compile(r"((?:async\s+)?(?:def|class)\s+)\w+")


@dataclass(frozen=True)
class Names:
    now: set[str]
    """Read while the statement runs: decorators, defaults, bases, and a class's body."""
    later: set[str]
    """Read when a function is called."""
    annotations: set[str]
    """Read by annotations alone."""
    assigned: set[str]
    """Set by a function that declares them global."""


def names_in(statement: str) -> Names:
    now, later, assigned = _globals(f"{POSTPONED_ANNOTATIONS}\n{statement}")
    for node in ast.parse(statement).body:  # in a class, `size = size` reads the global, though the name is its own
        for name, value in fields_of(node).items():
            now |= {name for inner in ast.walk(value) if isinstance(inner, ast.Name) and inner.id == name}
    eager_now, eager_later, _ = _globals(statement)
    return Names(now, later, (eager_now | eager_later) - now - later, assigned)


def _globals(statement: str) -> tuple[set[str], set[str], set[str]]:
    now, later, assigned = set[str](), set[str](), set[str]()

    def visit(table: symtable.SymbolTable, read: set[str]) -> None:
        for symbol in table.get_symbols():
            # symtable takes any function that is called `top` for the module, and its locals for globals.
            is_set = symbol.is_assigned() or symbol.is_imported()
            outside = table is module or (symbol.is_global() and not symbol.is_parameter() and not is_set)
            declared = table is not module and symbol.is_declared_global()
            if declared or (outside and symbol.is_referenced()):
                read.add(symbol.get_name())
            if declared and is_set:
                assigned.add(symbol.get_name())
        for child in table.get_children():
            deferred = child.get_type() == "function" and child.get_name() not in _COMPREHENSIONS
            visit(child, later if deferred else read)

    module = symtable.symtable(statement, "<function>", "exec")
    visit(module, now)
    return now - _MODULE_NAMES, later - _MODULE_NAMES, assigned


def fields_of(node: ast.AST) -> dict[str, ast.expr]:
    fields = {}
    for line in node.body if isinstance(node, ast.ClassDef) else ():
        match line:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                fields[name] = value
    return fields


def cut(text: str, node: Statement | ast.expr, name: str, edits: Mapping[ast.expr, str], *, decorated: bool) -> str:
    """Returns a statement that binds `name`, with other text in the place of the expressions in `edits`."""
    lines = text.encode().split(b"\n")  # ast counts columns in bytes

    def offset(line: int | None, column: int | None) -> int:
        return sum(len(before) + 1 for before in lines[: (line or 1) - 1]) + (column or 0)

    def between(start: int, end: int) -> str:
        content = text.encode()[:end]
        for old in sorted(edits, key=lambda old: (old.lineno, old.col_offset), reverse=True):
            first, last = offset(old.lineno, old.col_offset), offset(old.end_lineno, old.end_col_offset)
            if start <= first and last <= end:
                content = content[:first] + edits[old].encode() + content[last:]
        return content[start:].decode()

    start = offset(node.lineno, node.col_offset)
    body = between(start, offset(node.end_lineno, node.end_col_offset))
    if isinstance(node, ast.expr):
        return f"{name} = ({body})" if "\n" in body else f"{name} = {body}"
    body = _HEAD.sub(lambda head: head[1] + name, body, count=1)
    margin = lines[node.lineno - 1][: node.col_offset].decode()
    if decorated and node.decorator_list:
        first = node.decorator_list[0].lineno
        while not lines[first - 1].lstrip().startswith(b"@"):
            first -= 1
        body = between(offset(first, node.col_offset), start) + body
    if not margin:
        return body
    return _shift(f"if True:\n{margin}{body}", lambda line: line.removeprefix(margin)).partition("\n")[2]


def in_factory(statement: str, name: str, values: Mapping[str, str]) -> str:
    """Gives a definition its own meaning of some names, which mean something else in the rest of the script."""
    body = _shift(statement, lambda line: f"    {line}" if line else line)
    call = f"_make_{name}({', '.join(values.values())})"
    return f"def _make_{name}({', '.join(values)}):\n{body}\n\n    return {name}\n\n\n{name} = {call}"


def _shift(text: str, move: Callable[[str], str]) -> str:
    strings = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Constant | ast.JoinedStr))
    within_strings = {number for node in strings for number in range(node.lineno + 1, (node.end_lineno or 0) + 1)}
    return "\n".join(line if n in within_strings else move(line) for n, line in enumerate(text.split("\n"), 1))
