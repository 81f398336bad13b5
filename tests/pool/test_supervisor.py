from tests.pool.puppets import Puppets
from workerpool.messages import CannotStart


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


def test_a_worker_with_work_is_not_unloaded():
    pool = Puppets(idle_unload=1)
    pool.begin(pool.submit(stream=True))
    pool.wait(50)
    assert pool.workers[0].state == "ready"
