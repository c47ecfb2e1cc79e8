"""Says what cannot travel, who uses it, and what to do."""

import inspect
import io
from dataclasses import dataclass


class Unportable(ValueError):
    """A function, an argument or something that they use cannot be sent to a job. Nothing has been submitted."""


@dataclass(frozen=True)
class Use:
    name: str
    user: str | None = None
    """The function or class whose source has the name."""

    def refused(self, reason: str) -> Unportable:
        return Unportable(f"{self.name}, which {self.user} uses, {reason}" if self.user else f"{self.name} {reason}")

    def at(self, step: str) -> "Use":
        return Use(self.name + step, self.user)


def not_plain(value: object, use: Use) -> Unportable:
    kind, package = type(value), type(value).__module__.partition(".")[0]
    name = kind.__name__ if package in ("builtins", "__main__", "_io") else f"{package}.{kind.__name__}"
    return use.refused(f"is an object of the type {name}, and cannot be sent to the job. {_advice(value, package)}")


def _advice(value: object, package: str) -> str:
    if isinstance(value, io.IOBase):
        return "Open the file inside the function, on a volume that the job mounts."
    if package == "numpy":
        return "Pass its .tolist() if it is small, or else load it inside the function."
    for plain in (dict, list, tuple, str, int, float):
        if isinstance(value, plain):
            return f"Make a plain {plain.__name__} of it, or create it inside the function."
    if inspect.isroutine(value) and not inspect.ismethod(value):
        return "Wrap the function with a decorator on its def, or inside the function that uses it."
    return "Create or load it inside the function. Only functions, classes, imports and plain values travel."
