import asyncio
import errno
import io

import psutil
import pytest

from tests.pool.puppets import Puppets
from workerpool import Cancelled, EngineError, QueueFull, Unavailable
from workerpool.messages import Accepted, Audio, Cancel, Pause, Prefilled
from workerpool.pool import Request, State
from workerpool.pool.buffers import SECOND


@pytest.mark.parametrize(("policy", "chosen"), [("least_loaded", 1), ("round_robin", 0)])
def test_policies(policy, chosen):
    pool = Puppets(workers=2, policy=policy)
    first, second = pool.submit(), pool.submit()
    assert [pool.holder(request).id for request in (first, second)] == [0, 1]
    pool.finish(second)
    assert pool.holder(pool.submit()).id == chosen


def test_the_oldest_goes_first_and_streams_pass_files():
    pool = Puppets(batch_per_worker=1)
    running, older, newer, stream = pool.submit(), pool.submit(), pool.submit(), pool.submit(stream=True)
    assert pool.holder(stream)
    pool.finish(running)
    assert (bool(pool.holder(older)), pool.dispatcher.queue.waiting) == (True, [newer])


def test_the_queue_is_bounded_while_prefill_is_what_holds_it_up():
    pool = Puppets(batch_per_worker=1, prefill_workers=1, max_queue=2)
    for _ in range(3):
        pool.submit()
    with pytest.raises(QueueFull):
        for _ in range(2):
            pool.submit()


def test_a_request_that_loses_its_decode_worker_is_prefilled_afresh():
    pool = Puppets(batch_per_worker=1, prefill_workers=1)
    decode, prefill = pool.workers
    request = pool.submit()
    pool.say(prefill, Prefilled(pool.job(request).id, 1, b"kv"))
    assert decode.link[-1].kv == b"kv"
    pool.lose(decode)
    assert (pool.holder(request), prefill.link[-1].kv) == (prefill, None)


@pytest.mark.parametrize("killed", [False, True])
def test_requests_run_together_after_one_death_and_apart_after_two_until_the_cause_is_found(killed):
    pool = Puppets()
    [worker], requests = pool.workers, [pool.submit() for _ in range(3)]
    for held_after in 3, 1:
        for request in requests:
            pool.begin(request)
        pool.lose(worker, killed)
        pool.wait(1)
        assert (len(worker.requests), pool.ended) == (held_after, [])
    pool.begin(requests[0])
    pool.lose(worker, killed)
    pool.wait(1)
    assert (pool.ended, worker.requests) == (requests[:1], set(requests[1:]))
    assert isinstance(requests[0].error, EngineError)


def test_a_suspect_that_gets_well_past_the_crash_lets_the_next_one_run():
    pool = Puppets()
    [worker], book, other = pool.workers, pool.submit(), pool.submit()
    for _ in range(2):
        pool.begin(book, seconds=10)
        pool.begin(other)
        pool.lose(worker)
        pool.wait(1)
    pool.begin(book, seconds=11)
    assert pool.dispatcher.queue.waiting == [other]
    pool.say(worker, Audio(pool.job(book).id, bytes(5 * SECOND)))
    pool.begin(other)
    pool.lose(worker)
    assert (pool.ended, pool.dispatcher.queue.waiting) == ([other], [book])


def test_suspects_do_not_expire_while_they_wait_for_each_other():
    pool = Puppets(queue_timeout=10)
    requests = [pool.submit() for _ in range(20)]
    for _ in range(2):
        for request in requests:
            pool.begin(request)
        pool.lose(pool.workers[0])
        pool.wait(1)
    for request in requests:
        pool.begin(request)
        pool.wait(60)
        pool.finish(request)
    assert {request.state for request in requests} == {State.DONE}


@pytest.mark.parametrize("options", [{"text": "A. [pause 1s] B."}, {"n": 3, "response": "json"}], ids=str)
def test_one_callers_jobs_kill_only_two_workers(options):
    pool = Puppets()
    takes = pool.submit_takes(**options)
    for _ in range(2):
        for job in [job for take in takes for job in pool.jobs(take)]:
            pool.begin(job)
        pool.lose(pool.workers[0])
        pool.wait(1)
    assert pool.ended == takes


def test_a_request_whose_crash_comes_at_no_fixed_point_is_not_run_for_ever():
    pool = Puppets()
    request = pool.submit()
    for seconds in 1, 20, 1:
        assert not pool.ended
        pool.begin(request, seconds)
        pool.lose(pool.workers[0])
        pool.wait(2)
    assert isinstance(request.error, EngineError)


@pytest.mark.parametrize(("killed", "error"), [(True, Unavailable), (False, EngineError)])
def test_only_a_request_that_both_workers_had_begun_is_given_up_and_kills_are_not_its_fault(killed, error):
    pool = Puppets()
    guilty, unseen = pool.submit(), pool.submit()
    for _ in range(2):
        pool.say(pool.workers[0], Accepted(pool.job(guilty).id))
        pool.lose(pool.workers[0], killed)
        pool.wait(1)
    assert (type(guilty.error), guilty.error.retryable) == (error, False)
    assert pool.holder(unseen)


def test_a_bystander_is_not_blamed_for_a_stream_that_is_sent_again_and_kills_a_second_worker():
    pool = Puppets()
    book = pool.submit("A long and innocent text.")
    for seconds in 20, 2:
        pool.begin(book, seconds=seconds)
        pool.begin(poison := pool.submit("Poison.", stream=True))
        poison.take()
        pool.lose(pool.workers[0])
        pool.wait(1)
    pool.begin(book)
    pool.finish(book)
    assert book.state is State.DONE


def test_a_websockets_sentence_may_wait_unread_behind_an_earlier_one():
    pool = Puppets(reader_timeout=10)
    sentence = pool.submit(stream=True)
    sentence.in_session = True
    pool.begin(sentence, seconds=30)
    pool.wait(11)
    assert (sentence.error, sentence.unread_seconds) == (None, 30)


def test_a_deadline_holds_however_many_workers_die():
    pool = Puppets(queue_timeout=100, worker_timeout=10)
    request = pool.submit()
    pool.begin(request)
    for _ in range(4):
        assert not pool.ended
        pool.lose(pool.workers[0])
        pool.wait(30)
    assert isinstance(request.error, Unavailable)


def pauses(commands):
    return [command.paused for command in commands if isinstance(command, Pause)]


def test_a_slow_reader_is_kept_and_a_stalled_one_dropped():
    pool = Puppets(reader_timeout=10)
    stream, sent = pool.submit(stream=True), pool.workers[0].link
    job = pool.job(stream)
    pool.begin(stream, seconds=30)
    while stream.unread_seconds > 15:
        assert pauses(sent) == [True]
        pool.wait(9)
        stream.take()
    assert pauses(sent) == [True, False]
    pool.say(pool.workers[0], Audio(job.id, bytes(16 * SECOND)))
    pool.wait(11)
    assert (sent[-1], stream.unread_seconds) == (Cancel(job.id), 0)
    with pytest.raises(Cancelled, match="nobody read it"):
        list(stream)


def test_a_reader_who_catches_up_just_as_the_pause_is_decided_is_not_left_waiting(monkeypatch):
    pool = Puppets()
    stream, unread = pool.submit(stream=True), Request.unread_seconds.fget

    def overtaken(request):
        seconds = unread(request)
        while request.take():
            pass
        return seconds

    monkeypatch.setattr(Request, "unread_seconds", property(overtaken))
    pool.begin(stream, seconds=30)
    assert (pauses(pool.workers[0].link), stream.paused_since) == ([True, False], None)


def test_a_long_result_holds_no_file_once_it_is_saved():
    pool = Puppets()
    pool.begin(request := pool.submit(format="pcm"), seconds=61)
    pool.finish(request)
    held = psutil.Process().num_fds()
    assert request.save(io.BytesIO()) == 61
    assert psutil.Process().num_fds() < held


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_crash_between_waking_a_reader_and_its_read_does_not_end_the_stream(asynchronous):
    pool = Puppets()
    stream = pool.submit(stream=True)
    pool.begin(stream)

    def late_take():
        del stream.take
        pool.lose(pool.workers[0])
        nothing = stream.take()
        pool.wait(1)
        pool.begin(stream, seconds=2)
        pool.finish(stream)
        return nothing

    async def listen():
        return [pcm async for pcm in stream]

    stream.take = late_take
    assert b"".join(asyncio.run(listen()) if asynchronous else stream) == bytes(2 * SECOND)


def test_a_full_disk_fails_only_the_request_that_met_it(monkeypatch):
    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tempfile.TemporaryFile", no_room)
    pool = Puppets()
    long, short = pool.submit(), pool.submit()
    pool.begin(job := pool.job(long), seconds=61)
    pool.begin(short)
    pool.finish(short)
    assert ("No space" in long.error.message, long.error.retryable, short.state) == (True, True, State.DONE)
    assert Cancel(job.id) in pool.workers[0].link
