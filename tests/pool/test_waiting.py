"""Which requests expire in the queue, and waiting for room in it."""

import asyncio

import pytest

from tests.http.stage import Stage
from tests.pool.puppets import Puppets
from workerpool import QueueFull, Unavailable
from workerpool.messages import Admitted, Audio, Loading, Prefilled, Stats
from workerpool.options import Options
from workerpool.pool import State


def work_for_an_hour(pool, request):
    for _ in range(36):
        pool.wait(100)
        pool.say(pool.holder(request), Audio(pool.job(request).id, bytes(6400)))


def test_a_new_caller_is_told_before_openais_sdk_gives_up():
    pool = Puppets(batch_per_worker=1)
    pool.begin(running := pool.submit())
    waiting = pool.submit()
    pool.wait(500)
    assert not pool.ended
    pool.say(pool.holder(running), Stats())
    pool.wait(90)
    assert (pool.ended, type(waiting.error), waiting.error.retryable) == ([waiting], Unavailable, True)


def test_a_prefill_does_not_start_the_wait_afresh():
    pool = Puppets(batch_per_worker=1, prefill_workers=1)
    for wait in 0, 500:
        job = pool.job(request := pool.submit())
        pool.wait(wait)
        pool.say(pool.workers[1], Admitted(job.id), Prefilled(job.id, 1, b"kv"))
        if not wait:
            pool.begin(request)
    pool.wait(90)
    assert pool.ended == [request]


@pytest.mark.parametrize("flags", [{}, {"queue_timeout": 2}], ids=str)
def test_takes_outlast_their_own_batch_and_strangers_do_not(flags):
    pool = Puppets(batch_per_worker=1, **flags)
    takes, strangers = (pool.submit_takes(n=8, response="json") for _ in range(2))
    for take in takes:
        pool.begin(take)
        work_for_an_hour(pool, take)
        pool.finish(take)
    assert {take.state for take in takes} == {State.DONE}
    assert {take.state for take in strangers} == {State.FAILED}


def test_a_patient_request_expires_only_when_nothing_moves():
    pool = Puppets(batch_per_worker=1)
    running, waiting = pool.submit(), pool.submit(patient=True)
    pool.begin(running)
    work_for_an_hour(pool, running)
    pool.wait(500)
    assert not pool.ended
    pool.wait(100)  # With heartbeats only.
    assert "no progress" in waiting.error.message


def test_a_long_reload_is_progress_while_it_moves():
    pool = Puppets(idle_unload=1)
    pool.wait(2)
    request = pool.submit(patient=True)
    for step in range(20):
        pool.wait(100, warm=False)
        pool.say(pool.workers[0], Loading("loading weights", step / 20))
    pool.wait(1)
    assert pool.holder(request)


@pytest.mark.parametrize("stops", [False, True])
def test_waiting_for_room(stops):
    async def wait(stage):
        prepared = stage.pool.prepare(Options.checked({"text": "Hi.", "stream": True}))
        for _ in range(3):
            stage.pool.submit(prepared)
        with pytest.raises(QueueFull):
            stage.pool.submit(prepared)
        waiting = asyncio.create_task(stage.pool.wait_for_room(prepared))
        await asyncio.sleep(0)
        assert not waiting.done()
        stage.pool.stop() if stops else stage.end(stage.job())
        await asyncio.wait_for(waiting, 60)
        assert stops or stage.pool.submit(prepared)

    with Stage(batch_per_worker=1, max_queue=1) as stage:
        asyncio.run(wait(stage))
