"""A bounded HTTP request to a pod's progress port.

A user's image may do anything behind that port. An HTTP client bounds only the body, and would parse interim responses
for as long as they come, so the response is read first, up to a limit, and parsed afterwards.
"""

import asyncio
import http.client
import io
from collections.abc import Mapping
from http import HTTPStatus
from typing import TypeVar
from urllib.parse import urlsplit

from finetune_api.messages import MAX_MESSAGE_BYTES, Message

M = TypeVar("M", bound=Message)
MAX_ANSWER_BYTES = 4 * MAX_MESSAGE_BYTES  # leaves room for the headers of a service mesh


class NoAnswer(Exception):
    pass


async def request(
    address: str, path: str, kind: type[M], seconds: float, headers: Mapping[str, str] | None = None, body: bytes = b""
) -> M:
    """A request with a body is a POST."""
    fields = {"Host": address, "Connection": "close", **(headers or {}), "Content-Length": len(body)}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    try:
        async with asyncio.timeout(seconds):
            answer = await _exchange(
                address, f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\n{head}\r\n".encode() + body
            )
    except TimeoutError:
        raise NoAnswer(f"the answer takes more than {seconds} s") from None
    except OSError as error:
        raise NoAnswer(f"the connection failed: {error}") from None
    if (message := kind.decode(_body(answer, kind.max_bytes))) is None:
        raise NoAnswer(f"the answer is no {kind.__name__}")
    return message


async def _exchange(address: str, sent: bytes) -> bytes:
    target = urlsplit(f"//{address}")
    reader, writer = await asyncio.open_connection(target.hostname, target.port, limit=MAX_ANSWER_BYTES)
    try:
        writer.write(sent)
        await reader.readexactly(MAX_ANSWER_BYTES + 1)
    except asyncio.IncompleteReadError as closed:
        return closed.partial
    finally:
        writer.transport.abort()
    raise NoAnswer(f"the answer has more than {MAX_ANSWER_BYTES} bytes")


class _Received(io.BytesIO):
    """Enough of a socket for http.client to read from."""

    def makefile(self, mode: str) -> io.BytesIO:
        return self


def _body(answer: bytes, most_bytes: int) -> bytes:
    response = http.client.HTTPResponse(_Received(answer))  # type: ignore[arg-type]
    try:
        response.begin()
        body = response.read(most_bytes + 1)
    except Exception:  # odd headers make the parser raise all kinds
        raise NoAnswer("the answer is not HTTP") from None
    if response.status != HTTPStatus.OK:
        raise NoAnswer(f"the answer has the status {response.status}")
    return body
