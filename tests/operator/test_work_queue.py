import asyncio

from finetune_operator.kube.work_queue import WorkQueue


def drive(keys, handle):
    """Runs three workers until `handle` calls `finish`."""

    async def main():
        queue, finished = WorkQueue(), asyncio.Event()
        for key in keys:
            queue.add(key)
        workers = [asyncio.create_task(queue.work(lambda key: handle(key, queue, finished.set))) for _ in range(3)]
        await asyncio.wait_for(finished.wait(), 30)
        await asyncio.sleep(0.05)
        for worker in workers:
            worker.cancel()

    asyncio.run(main())


def test_a_key_that_is_marked_while_busy_runs_once_more_and_never_twice_at_a_time():
    log = []

    async def handle(key, queue, finish):
        log.append("begin")
        if len(log) == 1:
            queue.add(key)
            queue.add(key)
        else:
            finish()
        await asyncio.sleep(0)
        log.append("end")

    drive(["a", "a"], handle)
    assert log == ["begin", "end", "begin", "end"]


def test_an_error_is_retried_and_a_delay_is_kept():
    calls = []

    async def handle(key, _queue, finish):
        calls.append(key)
        if len(calls) == 1:
            raise OSError
        return 0.01 if len(calls) == 2 else finish()

    drive(["a"], handle)
    assert calls == ["a", "a", "a"]


def test_marks_that_may_wait_make_one_pass():
    calls = []

    async def handle(key, queue, finish):
        calls.append(key)
        if key == "first":
            for _ in range(3):
                queue.add_within("later", 0.01)
        else:
            finish()

    drive(["first"], handle)
    assert calls == ["first", "later"]


def test_the_key_of_a_cancelled_worker_goes_to_the_next():
    async def main():
        queue, taken = WorkQueue(), asyncio.Queue()

        async def hang(key):
            taken.put_nowait(key)
            await asyncio.Event().wait()

        queue.add("a")
        for _ in range(2):
            worker = asyncio.create_task(queue.work(hang))
            assert await asyncio.wait_for(taken.get(), 30) == "a"
            worker.cancel()
            await asyncio.wait([worker])
        assert len(queue) == 1

    asyncio.run(main())


def test_passes_that_wait_for_nothing_let_other_tasks_run():
    order = []

    async def handle(key, _queue, finish):
        order.append(key)
        if key == 0:
            asyncio.get_running_loop().call_soon(order.append, "other")
        if key == 19:
            finish()

    drive(range(20), handle)
    assert order.index("other") < order.index(19)
