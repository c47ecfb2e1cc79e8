"""The poller, against a real server that plays a pod."""

import asyncio

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from finetune_api.messages import ProgressReport
from finetune_api.status import Progress
from finetune_operator.planner.observation import Pod
from finetune_operator.shell.progress import ProgressPoller

REPORT = ProgressReport(progress=Progress(step=1, total_steps=2, epoch=0.5)).encode()


def poll_three_times(answer):
    async def main():
        asked, notified, third = [], [], asyncio.Event()

        async def handle(request):
            asked.append(request.path)
            if asked.count("/progress") == 3:
                third.set()
            return answer() if request.path == "/progress" else web.Response(text=REPORT)

        app = web.Application()
        app.router.add_get("/{any}", handle)
        async with Server(app, host="127.0.0.1") as server, aiohttp.ClientSession() as session:
            poller = ProgressPoller(session, 0.01, notified.append)
            poller.follow("job", Pod("pod", 1, 0, progress_address=f"127.0.0.1:{server.port}"))
            await asyncio.wait_for(third.wait(), 30)
            report = poller.latest("job")
            poller.follow("job", None)
            assert poller.latest("job") is None
        return report, notified

    return asyncio.run(main())


def test_only_new_progress_wakes_the_job():
    report, notified = poll_three_times(lambda: web.Response(text=REPORT))
    assert (report.pod, report.progress.step, notified) == ("pod", 1, ["job"])


@pytest.mark.parametrize(
    "answer",
    [
        lambda: web.Response(status=302, headers={"Location": "/elsewhere"}),
        lambda: web.Response(text=REPORT + " " * 100_000),
        lambda: web.Response(text="<html>"),
    ],
    ids=["redirect", "large", "not a report"],
)
def test_a_strange_answer_is_no_progress_and_polling_goes_on(answer):
    assert poll_three_times(answer) == (None, [])
