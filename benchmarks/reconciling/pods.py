"""Plays the scheduler, the kubelet and the trainers' progress ports."""

import asyncio
import contextlib
import fcntl
import ipaddress
import re
import socket
import struct
import time
from collections import Counter

from benchmarks.reconciling.server import CORE, ONLY_METADATA, Server
from finetune_api import names
from finetune_api.base import JsonObject
from finetune_api.messages import HOLD_SECONDS, Fault, LauncherState, Order, Outcome, ProgressReport
from finetune_api.status import Progress, Result

_FIRST_ADDRESS = ipaddress.ip_address("10.244.0.1")
_SIOCSIFADDR = 0x8916
_SUCCESS = Outcome(result=Result(model="/data/out/model", metrics={"f1": 0.5}))
_FAILURE = Outcome(fault=Fault(reason="TrainerError", message="It broke.", time=0))


class Pods:
    def __init__(self, server: Server) -> None:
        self._server = server
        self.present: dict[str, str] = {}
        """The name of each pod's job."""
        self.created: list[float] = []
        """When each was first seen."""
        self._addresses = 0
        self._deleted: asyncio.Queue[str] = asyncio.Queue()
        self._ending: set[str] = set()

    async def follow(self) -> None:
        releases = (self._release() for _ in range(8))
        await asyncio.gather(self._server.watch(f"{CORE}/pods", self._note, ONLY_METADATA), *releases)

    def _note(self, change: str, pod: JsonObject) -> None:
        metadata = pod["metadata"]
        name = metadata["name"]
        if change == "ADDED":
            self.present[name] = metadata["ownerReferences"][0]["name"]
            self.created.append(time.monotonic())
        elif change == "DELETED":
            del self.present[name]
        elif metadata.get("deletionGracePeriodSeconds") and name not in self._ending:
            self._ending.add(name)
            self._deleted.put_nowait(name)

    async def _release(self) -> None:
        while name := await self._deleted.get():
            await self._server.send("DELETE", f"{CORE}/pods/{name}", {"gracePeriodSeconds": 0})

    async def start(self, name: str) -> None:
        binding = {"metadata": {"name": name}, "target": {"name": "node"}}
        await self._server.send("POST", f"{CORE}/pods/{name}/binding", binding)
        self._addresses += 1
        address = str(_FIRST_ADDRESS + self._addresses)
        await self._write(name, "Running", {"running": {}}, podIP=address, podIPs=[{"ip": address}])

    async def succeed(self, name: str) -> None:
        await self._write(name, "Succeeded", {"terminated": {"exitCode": 0, "message": _SUCCESS.encode()}})

    async def fail(self, name: str) -> None:
        await self._write(name, "Failed", {"terminated": {"exitCode": 1, "message": _FAILURE.encode()}})

    async def _write(self, name: str, phase: str, state: JsonObject, **more: object) -> None:
        is_ready = phase == "Running"
        trainer = {"name": names.TRAINER_CONTAINER, "image": "x", "imageID": "", "ready": is_ready, "state": state}
        conditions = [{"type": kind, "status": str(is_ready)} for kind in ("Ready", "ContainersReady")]
        status = {"phase": phase, "conditions": conditions, "containerStatuses": [trainer], **more}
        await self._server.send("PATCH", f"{CORE}/pods/{name}/status", {"status": status})


class Trainers:
    """Every pod takes one step a millisecond, so a status tells how old it is."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self.are_training = False
        """Until then their reports are empty, as those of a trainer that loads its model."""
        self.last_step: int | None = None
        """If set, they all stay there."""
        self.polls: Counter[str] = Counter()
        self._attempts: dict[str, int] = {}

    def step(self) -> int:
        return self.last_step or int(1000 * (time.monotonic() - self._began))

    async def serve(self) -> None:
        # An address on the loopback interface makes its whole network local. The interface is the cluster's own.
        with socket.socket() as any_socket:
            request = struct.pack("16sH2x4s16x", b"lo:pods", socket.AF_INET, _FIRST_ADDRESS.packed)
            fcntl.ioctl(any_socket, _SIOCSIFADDR, request)
        async with await asyncio.start_server(self._answer, "0.0.0.0", names.PROGRESS_PORT) as listener:
            await listener.serve_forever()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Held requests are cancelled when the benchmark ends, and Python 3.11 would log each of them.
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            head = await reader.readuntil(b"\r\n\r\n")
            if head.startswith(b"POST"):
                return await self._take_order(head, reader, writer)
            self.polls[writer.get_extra_info("sockname")[0]] += 1
            progress = Progress(step=self.step(), total_steps=10**9, epoch=0.5, loss=0.25, examples_per_second=80)
            report = ProgressReport(progress=progress if self.are_training else None)
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n" + report.encode().encode())
        return None

    async def _take_order(self, head: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """As a launcher whose ranks run until they are told to stop."""
        length = re.search(rb"Content-Length: (\d+)", head)
        order = Order.decode(await reader.readexactly(int(length[1]))) if length else None
        assert order
        address = writer.get_extra_info("sockname")[0]
        attempt = self._attempts[address] = (
            order.ended + 1 if order.start else self._attempts.get(address, order.ended + 1)
        )
        state = LauncherState(attempt=max(attempt, order.ended), is_waiting=order.ended >= attempt)
        if f"If-None-Match: {state.tag}".encode() in head:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(reader.read(), HOLD_SECONDS)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n" + state.encode().encode())
