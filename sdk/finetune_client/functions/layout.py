"""Puts the statements of a script in an order in which they run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from finetune_client.functions.errors import Unportable


@dataclass
class Part:
    """The statements that bind one name."""

    text: str = ""
    now: set[str] = field(default_factory=set)
    """The names that must be bound before it."""
    later: set[str] = field(default_factory=set)
    """The names that must be bound before it is called."""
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
    reach = {name: _reach(part.now, parts) - {name} for name, part in parts.items()}
    while waiting:
        possible = [name for name, part in waiting.items() if not part.now & waiting.keys()]
        if not possible:
            raise Unportable(
                f"{', '.join(waiting)} cannot be sent to the job: each needs another of them to be defined first. "
                "Define them inside the function."
            )
        name = next((name for name in possible if not reach[name] & waiting.keys()), possible[0])
        for early in sorted(reach[name] & waiting.keys()):
            if empty := waiting[early].empty:
                yield f"{early} = {empty}"
                waiting[early] = Part(waiting[early].text, waiting[early].now)
        yield waiting.pop(name).text


def _reach(names: set[str], parts: Mapping[str, Part]) -> set[str]:
    found: set[str] = set()
    while names := (names & parts.keys()) - found:
        found |= names
        names = {inner for name in names for inner in parts[name].now | parts[name].later}
    return found
