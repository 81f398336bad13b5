"""Who gets a free slot when requests have many jobs."""

import sys

import pytest

from tests.pool.puppets import Puppets
from workerpool import QueueFull
from workerpool.messages import Admitted, Prefilled
from workerpool.pool import State

BOOK = "A line. [pause 1s] " * 100


def running(*requests):
    return [len(request.jobs.running) for request in requests]


def prefill_all(pool):
    worker = pool.workers[-1]
    while worker.jobs:
        job_id = next(iter(worker.jobs))
        pool.say(worker, Admitted(job_id), Prefilled(job_id, 1, b"kv"))


@pytest.mark.parametrize(("batch", "held"), [(1, 1), (2, 1), (4, 3), (32, 24)])
def test_a_file_runs_on_every_worker_and_leaves_a_quarter_of_the_slots(batch, held):
    pool = Puppets(workers=2, batch_per_worker=batch)
    pool.submit(BOOK)
    assert [len(worker.jobs) for worker in pool.workers] == [held, held]


def test_a_free_slot_goes_to_the_request_with_the_fewest_jobs_and_then_the_oldest():
    pool = Puppets(batch_per_worker=4)
    first, second, third, fourth = (pool.submit(BOOK) for _ in range(4))
    assert running(first, second, third, fourth) == [3, 1, 0, 0]
    pool.finish(first)
    assert running(first, second, third, fourth) == [2, 1, 1, 0]
    pool.finish(second)
    assert running(first, second, third, fourth) == [2, 1, 1, 0]
    pool.finish(first)
    assert running(first, second, third, fourth) == [1, 1, 1, 1]


def test_two_long_files_come_to_share_the_slots():
    pool = Puppets(batch_per_worker=8)
    first, second = pool.submit(BOOK), pool.submit(BOOK)
    for _ in range(6):
        pool.finish(first)
    assert running(first, second) == [3, 3]


def test_the_queue_and_the_totals_count_requests_not_jobs():
    pool = Puppets(batch_per_worker=4, max_queue=1)
    book, _, waiting = pool.submit(BOOK), pool.submit(), pool.submit(BOOK)
    assert (pool.dispatcher.queue.waiting, len(pool.workers[0].requests)) == ([waiting], 2)
    with pytest.raises(QueueFull):
        pool.submit()
    while not book.ended.is_set():
        pool.finish(book)
    assert (pool.dispatcher.total_processed, pool.workers[0].processed, pool.ended) == (1, 1, [book])


@pytest.mark.parametrize("prefill_workers", [0, 1])
def test_a_streams_next_job_keeps_its_slot_and_has_no_deadline(prefill_workers):
    pool = Puppets(batch_per_worker=1, prefill_workers=prefill_workers, queue_timeout=10)
    stream, _, newer = (pool.submit(BOOK, stream=True) for _ in range(3))
    for _ in range(3):
        if prefill_workers:
            prefill_all(pool)
        assert (pool.holder(stream).id, running(stream, newer)) == (0, [1, 0])
        assert pool.job(stream).kv == (b"kv" if prefill_workers else None)
        pool.begin(stream)
        pool.finish(stream)
    pool.wait(11)
    assert (stream.state, newer.state) == (State.RUNNING, State.FAILED)


def test_each_job_is_prefilled_but_only_a_batch_ahead_and_a_newcomer_still_passes():
    pool = Puppets(batch_per_worker=4, prefill_workers=1)
    book = pool.submit(BOOK)
    prefill_all(pool)
    assert [job.kv for job in pool.jobs(book)] == [b"kv"] * 3
    assert 1 <= sum(bool(job.kv) for job in book.jobs.unfinished.values()) <= 4
    newcomer = pool.submit()
    prefill_all(pool)
    assert pool.holder(newcomer).id == 0
    while not book.ended.is_set():
        assert pool.job(book).kv == b"kv"
        pool.finish(book)
        prefill_all(pool)
    assert book.state is State.DONE


def test_a_lost_job_is_not_kept_from_prefill_by_the_kv_of_a_later_one():
    pool = Puppets(batch_per_worker=1, prefill_workers=1)
    book = pool.submit("One. [pause 1s] Two.")
    prefill_all(pool)
    assert [job.kv for job in book.jobs.unfinished.values()] == [None, b"kv"]
    pool.lose(pool.workers[0])
    pool.wait(1)
    for _ in range(2):
        prefill_all(pool)
        pool.finish(book)
    assert book.state is State.DONE


@pytest.mark.parametrize("stream", [False, True])
def test_the_work_for_a_job_does_not_grow_with_the_script(stream):
    def lines_run(pauses):
        pool, count = Puppets(batch_per_worker=4), 0
        request = pool.submit("a[pause 0]" * pauses, stream=stream)

        def trace(*_):
            nonlocal count
            count += 1
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            for _ in range(200):
                pool.finish(pool.jobs(request)[-1])  # A whole file's first job never finishes.
        finally:
            sys.settrace(before)
        return count

    assert lines_run(5000) < 1.1 * lines_run(250)
