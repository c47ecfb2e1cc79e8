"""The poller and the connections to launchers, against servers on loopback that play a pod."""

import asyncio
import contextlib
import gzip
import itertools
import socket

import pytest

from bucket_servers import free_ports
from finetune_api.messages import LauncherState, Order, Outcome, ProgressReport
from finetune_api.status import Progress
from finetune_operator.controller import progress as progress_module
from finetune_operator.controller.launchers import LauncherConnections
from finetune_operator.controller.pod_http import NoAnswer
from finetune_operator.controller.progress import (
    POLLS_AT_ONCE,
    POLLS_PER_NAMESPACE,
    ProgressPoller,
    ask_for_progress,
)
from finetune_operator.kube.client import JobKey
from finetune_operator.planner.observation import Pod
from finetune_trainer.launcher.orders import Orders
from finetune_trainer.launcher.status_server import NodeCollector, serving_status
from finetune_trainer.runtime.channel import WorkerChannel

PROGRESS = Progress(step=1, total_steps=2, epoch=0.5)
REPORT = ProgressReport(progress=PROGRESS).encode().encode()
OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
GOOD = OK + b"\r\n" + REPORT
JOB = JobKey("team", "job")


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """So that a busy machine cannot turn one kind of answer into a slow one."""
    monkeypatch.setattr(progress_module, "MAX_SECONDS", 60)


@contextlib.asynccontextmanager
async def pod_that_answers(parts, pause=0.0):
    """Yields its address. `parts` gives the pieces of each answer, which may have no end."""
    answers = set()

    async def answer(reader, writer):
        answers.add(asyncio.current_task())
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            assert (await reader.readuntil(b"\r\n\r\n")).startswith((b"GET /progress ", b"POST /order "))
            for part in parts():
                writer.write(part)
                await writer.drain()
                await asyncio.sleep(pause)

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        try:
            yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            for task in answers:
                task.cancel()


def ask(start, endless=None, pause=0.0):
    def parts():
        return itertools.chain([start], [] if endless is None else itertools.repeat(endless))

    async def main():
        async with pod_that_answers(parts, pause) as address:
            return (await ask_for_progress(address)).progress

    return asyncio.run(main())


@pytest.mark.parametrize(
    "answer",
    [
        GOOD,
        OK + b"Content-Length: %d\r\n\r\n%s" % (len(REPORT), REPORT),
        CHUNKED + b"%x\r\n%s\r\n0\r\n\r\n" % (len(REPORT), REPORT),
        OK + b"\r\n" + REPORT.ljust(4096),
    ],
    ids=["to the end", "by length", "in chunks", "longest"],
)
def test_a_report_is_read_however_it_is_framed(answer):
    assert ask(answer) == PROGRESS


ENDLESS = {
    "body": (OK + b"\r\n", b" " * 1000),
    "header": (OK + b"A: ", b"a" * 1000),
    "headers": (OK, b"A: a\r\n" * 100),
    "interim answers": (b"", b"HTTP/1.1 100 Continue\r\n\r\n" * 100),
    "trailers": (CHUNKED + b"0\r\n", b"A: a\r\n" * 100),
}


@pytest.mark.parametrize("case", ENDLESS)
def test_a_flood_is_cut_off(case):
    with pytest.raises(NoAnswer, match="more than 16384 bytes"):
        ask(*ENDLESS[case])


@pytest.mark.parametrize("parts", [(b"", b""), (OK, b"a"), (GOOD, b" ")], ids=["silence", "headers", "body"])
def test_a_trickle_is_cut_off(parts, monkeypatch):
    monkeypatch.setattr(progress_module, "MAX_SECONDS", 0.05)
    with pytest.raises(NoAnswer, match=r"takes more than 0\.05 s"):
        ask(*parts, pause=0.01)


NONSENSE = {
    "nothing": (b"", "not HTTP"),
    "another protocol": (b"\x00\xff\r\n\r\n", "not HTTP"),
    "no chunk": (CHUNKED + b"zz\r\n", "not HTTP"),
    "huge chunk": (CHUNKED + b"f" * 100 + b"\r\n{}", "not HTTP"),
    "huge negative chunk": (CHUNKED + b"-" + b"f" * 100 + b"\r\n{}", "not HTTP"),
    "odd header": (OK + b"Content-Type: multipart/mixed; boundary*0=a; boundary*=b\r\n\r\n", "is not HTTP"),
    "redirect": (b"HTTP/1.1 302 Found\r\nLocation: /elsewhere\r\n\r\n" + REPORT, "the status 302"),
    "huge length": (OK + b"Content-Length: " + b"9" * 100 + b"\r\n\r\n{", "no ProgressReport"),
    "long report": (OK + b"\r\n" + REPORT.ljust(4097), "no ProgressReport"),
    "compressed": (OK + b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(REPORT), "no ProgressReport"),
    "page": (OK + b"\r\n<html>", "no ProgressReport"),
    "deep": (OK + b"\r\n" + b"[" * 2000 + b"]" * 2000, "no ProgressReport"),
    "negative step": (GOOD.replace(b'"step":1', b'"step":-1'), "no ProgressReport"),
    "huge step": (GOOD.replace(b'"step":1', b'"step":' + b"9" * 400), "no ProgressReport"),
    "not a number": (GOOD.replace(b"0.5", b"NaN"), "no ProgressReport"),
    "infinite": (GOOD.replace(b"0.5", b"1e999"), "no ProgressReport"),
    "infinite as text": (GOOD.replace(b"0.5", b'"inf"'), "no ProgressReport"),
    "infinite in digits": (GOOD.replace(b"0.5", b"9" * 400), "no ProgressReport"),
}


@pytest.mark.parametrize("case", NONSENSE)
def test_nonsense_is_no_progress(case):
    answer, words = NONSENSE[case]
    with pytest.raises(NoAnswer, match=words):
        ask(answer)


def test_a_closed_port_is_no_progress():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(NoAnswer, match="the connection failed"):
            asyncio.run(ask_for_progress(f"127.0.0.1:{closed.getsockname()[1]}"))


async def until(holds):
    async with asyncio.timeout(30):
        while not holds():
            await asyncio.sleep(0.01)


def test_polling_outlives_nonsense_and_only_new_progress_wakes_the_job():
    answers, notified = [b"?", GOOD, b"?", GOOD, b"?"], []

    async def main():
        async with pod_that_answers(lambda: [answers.pop()] if answers else []) as address:
            poller = ProgressPoller(0.01, notified.append)
            poller.follow(JOB, Pod("pod", 1, 0, progress_address=address))
            await until(lambda: not answers)
            report = poller.latest(JOB)
            assert (report.pod, report.progress, notified) == ("pod", PROGRESS, [JOB])
            poller.follow(JOB, None)
            assert poller.latest(JOB) is None

    asyncio.run(main())


def test_the_silent_pods_of_one_namespace_hold_up_no_other():
    held = []

    def silence():
        held.append(True)
        return itertools.repeat(b"")

    async def main():
        async with pod_that_answers(silence, 60) as silent, pod_that_answers(lambda: [GOOD]) as prompt:
            poller = ProgressPoller(60, lambda _: None)
            for number in range(2 * POLLS_AT_ONCE):
                poller.follow(JobKey("other", f"job-{number}"), Pod("pod", 1, 0, progress_address=silent))
            poller.follow(JOB, Pod("pod", 1, 0, progress_address=prompt))
            await until(lambda: poller.latest(JOB) and len(held) >= POLLS_PER_NAMESPACE)
            assert len(held) == POLLS_PER_NAMESPACE

    asyncio.run(main())


def test_a_real_launcher_wakes_the_job_when_it_waits_and_gets_each_new_order(tmp_path):
    orders, (port,), notified = Orders("token", 1), free_ports(1), []
    pod = Pod("pod", 1, 0, progress_address=f"127.0.0.1:{port}", token="token")

    async def main():
        connections = LauncherConnections(notified.append)

        def seen():
            return connections.with_states(JOB, [pod])[0]

        connections.give(JOB, [(pod, Order(ended=0, grace_seconds=1))])
        await until(lambda: seen().is_unreachable)
        with serving_status(NodeCollector(WorkerChannel(tmp_path), 1, False), orders, "127.0.0.1", port):
            await until(lambda: seen().launcher)
            assert (seen().is_unreachable, seen().is_waiting, notified) == (False, False, [])
            connections.give(JOB, [(pod, Order(ended=1, grace_seconds=1))])
            await until(lambda: orders.stop)
            orders.begin_waiting(Outcome(attempt=1))
            await until(lambda: notified)
            assert seen().launcher.state.outcome == Outcome(attempt=1)
        connections.give(JOB, [])
        assert seen() == pod

    asyncio.run(main())


def test_the_first_request_is_not_held_so_a_launcher_is_known_before_an_early_fault(tmp_path, monkeypatch):
    orders, (port,), tags = Orders("token", 1), free_ports(1), []
    pod, receive = Pod("pod", 1, 0, progress_address=f"127.0.0.1:{port}", token="token"), orders.receive
    monkeypatch.setattr(orders, "receive", lambda order, tag: tags.append(tag) or receive(order, tag))
    running = LauncherState(attempt=1, is_waiting=False)

    async def main():
        connections = LauncherConnections(lambda _: None)
        connections.give(JOB, [(pod, Order(ended=0, grace_seconds=1))])
        await until(lambda: len(tags) == 2)
        assert tags == [None, running.tag]
        assert connections.with_states(JOB, [pod])[0].launcher.state == running
        orders.begin_waiting(Outcome(attempt=1))  # which ends the held request

    with serving_status(NodeCollector(WorkerChannel(tmp_path), 1, False), orders, "127.0.0.1", port):
        asyncio.run(main())


def test_a_pod_that_answers_at_once_is_asked_ever_less_often(monkeypatch):
    attempts, pauses, sleep = itertools.count(), [], asyncio.sleep

    async def noted_sleep(seconds):
        pauses.extend([seconds] if seconds >= 0.1 else [])
        await sleep(0)

    def changing():
        return [OK + b"\r\n" + LauncherState(attempt=next(attempts), is_waiting=True).encode().encode()]

    async def main():
        async with pod_that_answers(changing) as address:
            pod = Pod("pod", 1, 0, progress_address=address, token="token")
            LauncherConnections(lambda _: None).give(JOB, [(pod, Order(ended=0, grace_seconds=1))])
            await until(lambda: len(pauses) >= 10)

    monkeypatch.setattr(asyncio, "sleep", noted_sleep)
    asyncio.run(main())
    assert pauses[:10] == pytest.approx([0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 15, 15])
