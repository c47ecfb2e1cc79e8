"""Elects one of the operator's replicas through a Lease."""

import asyncio
import logging
import socket
import time
import uuid
from datetime import UTC, datetime

from prometheus_client import Gauge

from finetune_api.base import JsonObject
from finetune_operator.kube.client import Api, ApiError

log = logging.getLogger(__name__)

_LEADER = Gauge("finetune_operator_leader", "1 on the replica that runs the jobs, and 0 on the others.")
_LEASE_SECONDS = 15
# A leader stops this long after its last renewal began, and so before any other replica may take over.
_TERM_SECONDS = 10
_RETRY_SECONDS = 2


def may_take(lease: JsonObject, identity: str, seconds_unchanged: float) -> bool:
    """A lease's age is measured here, so that the replicas' clocks need not agree."""
    spec = lease.get("spec", {})
    is_free = spec.get("holderIdentity") in (None, "", identity)
    return is_free or seconds_unchanged > spec.get("leaseDurationSeconds", _LEASE_SECONDS)


class LeaderElection:
    """Acquires and renews the Lease, and says whether this replica is the leader."""

    def __init__(self, api: Api, namespace: str, name: str) -> None:
        self._api = api
        self._name = name
        self._collection = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._identity = f"{socket.gethostname()}_{uuid.uuid4().hex[:8]}"
        self._lease: JsonObject = {}
        self._changed_at = self._term_ends = 0.0
        self._renewed = asyncio.Event()
        _LEADER.set_function(lambda: self.is_leader)

    @property
    def is_leader(self) -> bool:
        return time.monotonic() < self._term_ends

    async def wait(self) -> None:
        while not self.is_leader:
            self._renewed.clear()
            await self._renewed.wait()

    async def wait_for_loss(self) -> None:
        while self.is_leader:
            await asyncio.sleep(min(self._term_ends - time.monotonic(), _RETRY_SECONDS / 10))

    async def campaign(self) -> None:
        """Runs until it is cancelled, and then releases the Lease."""
        was_leader = False
        try:
            while True:
                try:
                    async with asyncio.timeout(_TERM_SECONDS / 2):
                        await self._try_to_hold()
                except (ApiError, TimeoutError) as error:
                    log.warning("Could not read or renew the Lease %s: %s", self._name, str(error) or "timed out")
                if was_leader != self.is_leader:
                    was_leader = self.is_leader
                    log.info("This replica is %s the leader", "now" if was_leader else "no longer")
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._term_ends = 0
            try:
                async with asyncio.timeout(_TERM_SECONDS / 2):
                    await self._release()
            except (ApiError, TimeoutError) as error:
                log.warning("Could not release the Lease %s: %s", self._name, str(error) or "timed out")

    async def _release(self) -> None:
        """Reads the lease first: a renewal that was cancelled may have reached the server, or may yet."""
        while True:
            self._lease = await self._read()
            if self._lease.get("spec", {}).get("holderIdentity") != self._identity:
                return
            try:
                await self._write({"holderIdentity": ""})
            except ApiError as error:
                if error.status != 409:
                    raise
            else:
                return

    async def _try_to_hold(self) -> None:
        began = time.monotonic()
        lease = await self._read()
        if lease != self._lease:
            self._lease, self._changed_at = lease, time.monotonic()
        if not may_take(lease, self._identity, time.monotonic() - self._changed_at):
            self._term_ends = 0
            return
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": self._identity, "leaseDurationSeconds": _LEASE_SECONDS, "renewTime": now}
        is_renewal = lease.get("spec", {}).get("holderIdentity") == self._identity
        await self._write(spec if is_renewal else spec | {"acquireTime": now})
        self._term_ends = began + _TERM_SECONDS
        self._renewed.set()

    async def _read(self) -> JsonObject:
        try:
            return await self._api.request("GET", f"{self._collection}/{self._name}")
        except ApiError as error:
            if error.status != 404:
                raise
            return {}

    async def _write(self, changes: JsonObject) -> None:
        """Fails with 409 if another replica has written since the last read."""
        if self._lease:
            body = self._lease | {"spec": self._lease.get("spec", {}) | changes}
            self._lease = await self._api.request("PUT", f"{self._collection}/{self._name}", body)
        else:
            body = {"metadata": {"name": self._name}, "spec": changes}
            self._lease = await self._api.request("POST", self._collection, body)
