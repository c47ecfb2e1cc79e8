"""Lists and objects that were saved into a cell of a table: as JSON, or as Python and NumPy print them."""

import ast
import contextlib
import json
import re
from typing import Any

_STRING = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')(\s+(?=["']))?""", re.DOTALL)
_SPACED_NUMBERS = re.compile(r"\[[-0-9.\s]+\]")
_LONGEST_PYTHON, _LONGEST_JSON = 100_000, 2**22


def parse_cell(text: str) -> Any:
    """Raises ValueError if it is neither. Tuples and sets become lists."""
    text = text.strip()
    if _SPACED_NUMBERS.fullmatch(text):
        text = f"[{', '.join(text[1:-1].split())}]"
    if len(text) <= _LONGEST_JSON:
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
    if len(text) <= _LONGEST_PYTHON:
        with contextlib.suppress(SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(_AsJson().visit(ast.parse(_with_commas(text), mode="eval")))
    raise ValueError(text)


def _with_commas(text: str) -> str:
    """NumPy prints `['a' 'b']`, which to Python is one string."""
    return _STRING.sub(lambda match: match[1] + ("," if match[2] else ""), text)


class _AsJson(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        """`array([1], dtype=int32)` stands for `[1]`, and `set()` for `[]`."""
        return self.visit(node.args[0]) if node.args else ast.List([])

    def visit_Tuple(self, node: ast.Tuple | ast.Set) -> Any:
        return ast.List(list(map(self.visit, node.elts)))

    def visit_Set(self, node: ast.Set) -> Any:
        return self.visit_Tuple(node)

    def visit_Constant(self, node: ast.Constant) -> Any:
        if node.value is Ellipsis:  # NumPy has left out the middle of a long array
            raise TypeError
        return node
