"""Serves /metrics and /healthz."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest


async def _metrics(_: web.Request) -> web.Response:
    return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


async def _health(_: web.Request) -> web.Response:
    """It shares the event loop with the workers, so it falls silent if they block."""
    return web.Response(text="ok")


@asynccontextmanager
async def serve(port: int) -> AsyncIterator[None]:
    app = web.Application()
    app.add_routes([web.get("/metrics", _metrics), web.get("/healthz", _health)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, port=port).start()
        yield
    finally:
        await runner.cleanup()
