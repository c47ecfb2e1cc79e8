"""The start and the end of a pod's processes: their assignment from the operator, their imports, and their exit."""

import contextlib
import gc
import ipaddress
import json
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import NoReturn, TypeVar

import psutil

from finetune_api.job import Script
from finetune_api.messages import Assignment
from finetune_api.names import ASSIGNMENT_VARIABLE, PARENT_PID_VARIABLE, SCRIPT_VARIABLE_PREFIX
from finetune_api.recipe import Recipe
from finetune_api.validation import parse
from finetune_trainer.runtime.errors import InvalidInput

log = logging.getLogger(__name__)

T = TypeVar("T")
# A pod's name appears a second or two after the pod starts, and cluster DNS caches "no such name" for 30 s.
_FIRST_LOOKUP_SECONDS = 3


def read_assignment(environment: Mapping[str, str]) -> Assignment:
    with _understood():
        return Assignment.model_validate_json(environment[ASSIGNMENT_VARIABLE])


def read_recipe(assignment: Assignment) -> Recipe:
    with _understood():
        return parse(Recipe, assignment.recipe)


def read_script(assignment: Assignment, environment: Mapping[str, str]) -> Script | None:
    parts = [environment[f"{SCRIPT_VARIABLE_PREFIX}{index}"] for index in range(assignment.script_parts or 0)]
    with _understood():
        return parse(Script, json.loads("".join(parts))) if parts else None


@contextlib.contextmanager
def _understood() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidInput(f"The trainer image is too old for this job. Use a newer one. ({error})") from None


@contextlib.contextmanager
def fast_imports(*hidden: str) -> Iterator[None]:
    """Pauses the garbage collector, which would take a quarter of the time to scan objects that all stay.

    Meanwhile the `hidden` packages look uninstalled, so that libraries do not import them just because they are there.
    """
    absent = [name for name in hidden if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for name in absent:
            del sys.modules[name]


def wait_for_master_name(seconds_since_start: float) -> None:
    """torch would wait too, but its pauses grow to a minute. The watchdog ends a wait that is too long."""
    master = os.environ["MASTER_ADDR"]
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(master)
        return
    time.sleep(max(0, _FIRST_LOOKUP_SECONDS - seconds_since_start))
    if not resolves(master):
        log.info("Waiting for the name %s to resolve", master)
        while not resolves(master):
            time.sleep(0.5)


def resolves(name: str) -> bool:
    try:
        return bool(socket.getaddrinfo(name, None))
    except OSError:
        return False


def exit_with_parent() -> None:
    """Each rank has its own session, so outside a container nothing else would end it and its children."""

    def watch() -> None:
        parent = int(os.environ[PARENT_PID_VARIABLE])
        while os.getppid() == parent or parent in (ancestor.pid for ancestor in psutil.Process().parents()):
            time.sleep(1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def in_background(work: Callable[[], T]) -> Future[T]:
    """Uses a daemon thread. Python would wait for an executor's thread when the process is told to stop."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def exit_at_once(code: int) -> NoReturn:
    """A normal exit takes a second, and can hang on a collective that the other ranks never join."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)
