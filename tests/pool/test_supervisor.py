import msgspec
import pytest

from tests.pool.puppets import LONG_FORM, ONE_SPEAKER, Puppets
from workerpool.messages import CannotStart, Loading


def test_back_off_doubles_to_a_limit_and_a_steady_worker_resets_it():
    pool = Puppets()
    [worker], waits = pool.workers, []
    for lasts in [0] * 9 + [11]:
        pool.wait(lasts)
        pool.lose(worker)
        waits.append(worker.launch_at - pool.now)
        pool.wait(waits[-1])
    assert waits == [0.25, 0.5, 1, 2, 4, 8, 16, 30, 30, 0.25]


def fail_to_start(pool, worker):
    pool.wait(30, warm=False)
    pool.say(worker, CannotStart("no memory"))


def test_the_last_worker_gets_several_tries_and_then_the_pool_gives_up():
    pool = Puppets()
    pool.lose(pool.workers[0])
    for _ in range(4):
        assert pool.supervisor.failure is None
        fail_to_start(pool, pool.workers[0])
    assert "no memory" in pool.supervisor.failure.message


def test_one_hopeless_worker_does_not_stop_the_others():
    pool = Puppets(workers=2)
    pool.lose(pool.workers[0])
    for _ in range(10):
        fail_to_start(pool, pool.workers[0])
    assert pool.supervisor.failure is None
    assert pool.holder(pool.submit()).id == 1


def test_failures_are_not_saved_up_over_idle_unloads():
    pool = Puppets(idle_unload=1)
    [worker] = pool.workers
    for _ in range(10):
        pool.wait(2)
        assert worker.state == "stopped"
        request = pool.submit()
        fail_to_start(pool, worker)
        pool.wait(30)
        pool.finish(request)
    assert pool.supervisor.failure is None


def test_a_reload_that_hangs_is_not_ready_and_in_the_end_is_replaced():
    pool = Puppets(idle_unload=1, worker_timeout=10)
    [worker] = pool.workers

    def load(seconds, fraction):
        pool.say(worker, Loading("loading weights", fraction))
        pool.wait(seconds, warm=False)

    pool.wait(2)
    pool.submit()
    pool.wait(0, warm=False)
    for step in range(5):
        load(9, step / 10)
    assert pool.supervisor.unloaded
    load(2, 0.4)
    assert (pool.supervisor.unloaded, worker.restarts) == (False, 0)
    load(600, 0.4)
    assert worker.restarts == 1


def test_a_reload_that_fails_is_not_ready():
    pool = Puppets(idle_unload=1)
    pool.wait(2)
    pool.submit()
    fail_to_start(pool, pool.workers[0])
    assert not pool.supervisor.unloaded


def test_a_first_start_may_compile_for_as_long_as_it_takes():
    pool = Puppets()
    [worker] = pool.workers
    worker.state, worker.info = "starting", None
    pool.wait(3600, warm=False)
    assert (worker.state, pool.supervisor.failure) == ("starting", None)


def test_time_in_which_the_front_stood_still_counts_against_nobody():
    pool = Puppets(batch_per_worker=1)
    pool.begin(pool.submit(stream=True), seconds=30)
    pool.begin(pool.submit())
    pool.submit(), pool.submit(patient=True)
    pool.now += 3600
    pool.supervisor.postpone(3600, pool.now)
    pool.supervisor.tick(pool.now)
    assert (pool.workers[0].restarts, pool.ended) == (0, [])


def test_a_worker_with_work_is_not_unloaded():
    pool = Puppets(idle_unload=1)
    pool.begin(pool.submit(stream=True))
    pool.wait(50)
    assert pool.workers[0].state == "ready"


@pytest.mark.parametrize(("model", "way_out"), [(LONG_FORM, True), (ONE_SPEAKER, False)])
def test_a_server_slower_than_real_time_says_so_once(caplog, model, way_out):
    pool = Puppets(model, frame_seconds=0.24, workers=2)
    pool.lose(pool.workers[0])
    pool.wait(1)
    [warning] = [record for record in caplog.records if "stutter" in record.message]
    assert (warning.levelname, "240 ms" in warning.message) == ("WARNING", True)
    assert ("--model microsoft/VibeVoice-Realtime-0.5B" in warning.message) == way_out


def test_a_server_that_keeps_up_gives_no_warning(caplog):
    assert Puppets(frame_seconds=0.13).workers[0].state == "ready"
    assert "stutter" not in caplog.text


def test_jobs_are_cut_for_the_smallest_context_and_earlier_ones_avoid_it():
    pool = Puppets(workers=2)
    earlier = pool.submit("Hi. [pause 1s] " * 4, stream=True)
    small = msgspec.structs.replace(LONG_FORM, context=2000)
    pool.say(pool.workers[1], msgspec.structs.replace(pool.ready, model=small))
    assert pool.supervisor.model == small
    for _ in range(3):
        pool.finish(earlier)
        assert pool.holder(earlier).id == 0
    assert len(pool.jobs(pool.submit("Some words. " * 200))) > 1
