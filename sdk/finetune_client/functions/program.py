"""Gathers all that a function uses into the namespace of one script, in an order in which it runs."""

import ast
import builtins
import inspect
import itertools
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType

from finetune_client.functions import definitions, expressions
from finetune_client.functions.definitions import Definition, methods_of, node_of
from finetune_client.functions.errors import Unportable, Use, not_plain
from finetune_client.functions.expressions import is_plain, literal
from finetune_client.functions.names import POSTPONED_ANNOTATIONS, Names, cut, fields_of, in_factory, names_in
from finetune_client.functions.sources import Namespace, Sources, is_own

_SHELL_ONLY = {"get_ipython": "Replace %magics and !commands, as by subprocess.run.", "display": "Use print."}
_EMPTY: dict[type, str] = {dict: "{}", list: "[]", set: "set()"}
_TYPING_MODULES = ("typing", "typing_extensions")
_UNSET = object()


@dataclass
class Part:
    """The statements that bind one name."""

    text: str = ""
    now: set[str] = field(default_factory=set)
    """The names that must be bound before it."""
    later: set[str] = field(default_factory=set)
    """The names that must be bound before it is called."""
    annotations: set[str] = field(default_factory=set)
    empty: str | None = None
    """Stands in for a registry, while the decorators that fill it run."""


def lay_out(imports: set[str], parts: Mapping[str, Part]) -> str:
    # `import a.b` also imports a.
    needed = [line for line in imports if not any(o.startswith(f"{line}.") and " as " not in o for o in imports)]
    text = "\n".join(sorted(needed, key=lambda line: (line.startswith("from "), line)))
    apart = True
    for statement in _in_order(parts):
        block = statement.startswith(("def ", "async def ", "class ", "@"))
        text += ("\n\n\n" if block or apart else "\n") + statement
        apart = block
    return text.lstrip("\n")


def _in_order(parts: Mapping[str, Part]) -> Iterator[str]:
    # Constants read best at the top.
    waiting = dict(sorted(parts.items(), key=lambda item: bool(item[1].now) or not item[1].text.startswith(item[0])))
    # What a statement names, it may call: a decorator needs its own helpers at once.
    dependencies = {name: _dependencies(part.now, parts) - {name} for name, part in parts.items()}
    while waiting:
        possible = [name for name, part in waiting.items() if not part.now & waiting.keys()]
        if not possible:
            raise Unportable(
                f"{', '.join(waiting)} each need another to be defined first. Define them in the function."
            )
        name = next((name for name in possible if not dependencies[name] & waiting.keys()), possible[0])
        for early in sorted(dependencies[name] & waiting.keys()):
            if empty := waiting[early].empty:
                yield f"{early} = {empty}"
                waiting[early] = Part(waiting[early].text, waiting[early].now)
        yield waiting.pop(name).text


def _dependencies(names: set[str], parts: Mapping[str, Part]) -> set[str]:
    found = names & parts.keys()
    wider = found.union(*(parts[name].now | parts[name].later for name in found)) & parts.keys()
    return found if wider == found else _dependencies(wider, parts)


class Program:
    def __init__(self, home: Namespace) -> None:
        """`home` is the notebook or the file of the function. Other modules are imported, and not taken apart."""
        self._home = home
        self._values: Namespace = {}
        self._parts: dict[str, Part] = {}
        self._constants, self._imports, self._assigned = set[str](), set[str](), set[str]()
        self._postponed = sys.version_info >= (3, 14)
        self._undefined: list[Use] = []

    def expression(self, value: object, use: Use, part: Part | None = None) -> str:
        """Returns what gives the value in the script, and adds what that needs."""

        def refer(inner: object, inner_use: Use) -> str:
            name = self._name_for(inner, inner_use)
            if part:
                part.now.add(name)
            return name

        shared = [name for name in self._parts if self._values[name] is value and type(value) in _EMPTY]
        return shared[0] if shared and part is None else literal(value, use, refer)

    def text(self) -> str:
        for use in self._undefined:
            if use.name not in self._assigned:
                raise use.refused("is not defined. Run the cell that defines or imports it, or make it a parameter.")
        for part in self._parts.values():
            (part.later if self._postponed else part.now).update(part.annotations)
        future = f"{POSTPONED_ANNOTATIONS}\n\n" if self._postponed else ""
        return future + lay_out(self._imports, self._parts)

    def definitions(self) -> dict[str, tuple[str, object]]:
        """The text and the live object for each name that the script binds by more than an import."""
        return {name: (part.text, self._values[name]) for name, part in self._parts.items()}

    def _is_free(self, name: str, value: object) -> bool:
        """A name is kept for what it means at home, since a function that is found later may use it."""
        return (vars(builtins) | self._home | self._values).get(name, value) is value

    def _name_for(self, value: object, use: Use) -> str:
        """Names a function, class or module that is held by something else, such as a list or an argument."""
        for name, known in self._values.items():
            if known is value and name not in self._constants:
                return name
        found = self._find(None, value, Sources(self._home), use)
        if found is None:
            raise not_plain(value, use)
        own = found.name if isinstance(found, Definition) else found.attribute or found.module.rpartition(".")[2]
        base = own or "function"
        names = itertools.chain([base], (f"{base}_{number}" for number in itertools.count(2)))
        name = next(name for name in names if self._is_free(name, value))
        self._add(name, value, found)
        return name

    def _bind(self, name: str, value: object, sources: Sources, use: Use) -> None:
        if name in self._values:
            return
        found = self._find(name, value, sources, use)
        first = next((other for other, known in self._values.items() if known is value), None)
        if isinstance(found, Definition) and not first and found.name not in (None, name):
            first = self._name_for(value, use) if self._is_free(found.name or name, value) else None
            if name in self._values:
                return
        if first and (isinstance(found, Definition) or type(value) in _EMPTY):
            self._values[name] = value
            self._parts[name] = Part(f"{name} = {first}", {first})
        elif found:
            self._add(name, value, found)
        else:
            self._values[name] = value
            self._constants.add(name)
            part = Part(empty=_EMPTY.get(type(value)))
            part.text = f"{name} = {self.expression(value, use, part)}"
            self._parts[name] = part

    def _find(
        self, name: str | None, value: object, sources: Sources, use: Use
    ) -> Definition | expressions.Import | None:
        """Returns None for what is a plain value or nothing that can travel."""
        written = expressions.as_written(name, value, sources) if name else None
        if is_plain(value):
            # A cell may have changed a dict that it took from the user's own module.
            return written if written and not is_own(written.module) else None
        for found in (written, expressions.as_exported(value, sources.namespace)):
            if found and (found.attribute is None or found.module != self._home.get("__name__")):
                return found
        if inspect.isclass(value):
            module = sys.modules.get(value.__module__)
            if value.__module__ != self._home.get("__name__") and module:
                sources = Sources(vars(module))
            made = definitions.of_class(value, sources) or definitions.of_assignment(value.__name__, value, sources)
        elif type(value).__module__ in _TYPING_MODULES or type(value).__name__ in ("GenericAlias", "UnionType"):
            return definitions.of_assignment(name, value, sources) if name else None
        else:
            made = definitions.of_callable(value)
        if made is None and (inspect.isclass(value) or definitions.is_users(value)):
            raise use.refused(
                "has no source that can be found. Define it in a file, a notebook or IPython, not by exec or at "
                "Python's own prompt. If its file has changed since it was imported, reload it."
            )
        return made

    def _add(self, name: str, value: object, found: Definition | expressions.Import) -> None:
        self._values[name] = value
        if isinstance(found, Definition):
            self._parts[name] = self._define(name, found)
        elif found != expressions.Import("builtins", name):
            self._imports.add(found.statement(name))

    def _define(self, name: str, definition: Definition) -> Part:
        part, user = Part(), definition.name or name
        source, node, decorated = definition.source.text, definition.node, definition.decorated
        values = drifted(definition)
        bare = cut(source, node, name, dict.fromkeys(values, "None"), decorated=decorated)
        names = _names_in(bare, user)
        self._assigned |= names.assigned
        self._postponed |= definitions.has_postponed_annotations(definition)
        shadowed = self._bind_all(name, names, definition, part)
        self._import_submodules(bare, names, definition.scope)
        edits = {old: self.expression(value, Use(ast.unparse(old), user), part) for old, value in values.items()}
        part.text = cut(source, node, name, edits, decorated=decorated)
        if shadowed:
            part.text = in_factory(part.text, name, shadowed)
        for key, value in definitions.changed_attributes(definition).items():
            is_sent = is_plain(value) or any(definition.sources.mentioning(f"{user}.{key} = "))
            if is_sent and fields_of(node).get(key) not in values:
                part.text += f"\n{name}.{key} = {self.expression(value, Use(f'{user}.{key}'), part)}"
                part.now.discard(name)
        return part

    def _bind_all(self, name: str, names: Names, definition: Definition, part: Part) -> dict[str, str]:
        """Returns the expressions for those names that mean something else in the script."""
        scope, shadowed = vars(builtins) | definition.scope, {}
        for used in sorted(names.now | names.later | names.annotations):
            use = Use(used, definition.name or name)
            if used in _SHELL_ONLY and getattr(scope.get(used), "__module__", "").startswith(("IPython", "ipykernel")):
                raise use.refused(f"is IPython's, which a job does not have. {_SHELL_ONLY[used]}")
            if used not in scope and used in names.annotations:
                self._postponed = True
            elif used not in scope:
                self._undefined.append(use)
            elif not self._is_free(used, scope[used]):
                shadowed[used] = self.expression(scope[used], use, part)
            else:
                self._bind(used, scope[used], definition.sources, use)
                when = part.now if used in names.now else part.later if used in names.later else part.annotations
                when.add(used)
        return shadowed

    def _import_submodules(self, statement: str, names: Names, scope: Namespace) -> None:
        for first, *rest in (dotted.split(".") for dotted in re.findall(r"(?<![\w.])\w+(?:\.\w+)+", statement)):
            module = scope.get(first) if first in names.now | names.later | names.annotations else None
            if isinstance(module, ModuleType) and (inner := expressions.submodule(module, rest)):
                top = inner.partition(".")[0]
                package = module if module.__name__ == top else sys.modules[top]  # transformers swaps its own
                is_free = self._is_free(top, package)
                self._values |= {top: package} if is_free else {}
                self._imports.add(f"import {inner}" if is_free else f"import {inner} as _{inner.replace('.', '_')}")


def _names_in(statement: str, user: str) -> Names:
    if any(isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(ast.parse(statement))):
        raise Unportable(f"{user} has a relative import, which cannot work in the job. Give the module's full name.")
    try:
        return names_in(statement)
    except SyntaxError as error:
        problem = f"{user} cannot be sent to the job without the function around it ({error.msg})"
        raise Unportable(f"{problem}. Keep its state in a dict or a global.") from None


def drifted(definition: Definition) -> dict[ast.expr, object]:
    """Returns the expressions that must be replaced by the values that they had."""
    scope = vars(builtins) | definition.scope
    found: dict[ast.expr, object] = {}
    for expression, value in _evaluated(definition):
        inside = list(ast.walk(expression))
        names = [node.id for node in inside if isinstance(node, ast.Name)]
        # A call is left to the pod: it may ask whether there is a GPU.
        if not names or any(isinstance(node, ast.Call | ast.Lambda) for node in inside):
            continue
        is_of_module = isinstance(expression, ast.Attribute) and inspect.ismodule(scope.get(names[0]))
        if isinstance(expression, ast.Name):
            found |= {expression: value} if scope.get(expression.id, _UNSET) is not value else {}
        elif is_plain(value) and not is_of_module:
            found[expression] = value
    return found


def _evaluated(definition: Definition) -> Iterator[tuple[ast.expr, object]]:
    subject, node = definition.subject, definition.node
    if isinstance(subject, FunctionType):
        yield from _defaults(subject, node)
    elif isinstance(subject, type) and isinstance(node, ast.ClassDef):
        bases = vars(subject).get("__orig_bases__", subject.__bases__)
        if len(bases) == len(node.bases):
            yield from zip(node.bases, bases, strict=True)
        for name, expression in fields_of(node).items():
            if name in vars(subject) and is_plain(vars(subject)[name]):
                yield expression, vars(subject)[name]
        for method in methods_of(subject):
            yield from ((default, value) for default, value in _defaults(method, node) if is_plain(value))


def _defaults(function: FunctionType, tree: ast.AST) -> Iterator[tuple[ast.expr, object]]:
    if node := node_of(function.__code__, tree):
        yield from zip(node.args.defaults, function.__defaults__ or (), strict=False)
        values = function.__kwdefaults__ or {}
        for parameter, default in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True):
            if default and parameter.arg in values:
                yield default, values[parameter.arg]
