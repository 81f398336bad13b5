"""Pauses, limits and captions, and how the jobs' audio becomes one recording."""

import io
import random
import tracemalloc

import psutil
import pytest

from tests.pool.puppets import LONG_FORM, Puppets
from workerpool import EngineError, Unavailable
from workerpool.messages import Audio, Cancel, Failed, Segment
from workerpool.pool import Caption, State
from workerpool.pool.buffers import SECOND

FRAME = 6400  # Bytes.

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])


def frames(mark, count):
    return mark.encode() * FRAME * count


def speak(pool, job, count=3):
    """As a worker would. The audio is the first letter of the job's text."""
    made = min(count, job.max_frames)
    pool.begin(job, pcm=frames(job.turns[0].text[0], made))
    pool.finish(job, "stop" if made == count else "length", [Segment(0, made * 3200, 0 if made == count else None)])


def audio_of(request):
    assert request.state is State.DONE, request.error
    if request.is_stream:
        return b"".join(request)
    request.save(file := io.BytesIO())
    return file.getvalue()


def run(text, count=3, **options):
    """The latest of the running jobs always finishes first."""
    pool = Puppets()
    request = pool.submit(text, format="pcm", **options)
    while not request.ended.is_set():
        speak(pool, pool.jobs(request)[-1], count)
    assert not pool.workers[0].jobs
    return request


@both_ways
def test_pauses_are_exact_silence_outside_the_captions(stream):
    request = run("[pause 0.5s] A. [pause 1.5s] [pause 1ms] Speaker\nSpeaker 2: B. [pause 2s]", stream=stream)
    assert audio_of(request) == bytes(24_000) + frames("A", 3) + bytes(72_048) + frames("S", 3) + bytes(96_000)
    assert request.captions == [Caption(0.5, 0.9, "Speaker 2", "A."), Caption(2.401, 2.801, "Speaker 2", "Speaker")]
    assert (request.ending, request.duration, request.prompt_tokens) == ("stop", 4.801, 2)


@both_ways
@pytest.mark.parametrize(("seconds", "count"), [(0.134, 1), (0.4, 3), (1, 7), (2.8, 21)])
def test_max_seconds_is_a_whole_number_of_frames(stream, seconds, count):
    request = run("A.", count=50, max_seconds=seconds, stream=stream)
    assert (audio_of(request), request.ending) == (frames("A", count), "limit")


@both_ways
@pytest.mark.parametrize(
    ("text", "audio", "ending"),
    [
        ("[pause 5s] A.", bytes(15 * FRAME), "limit"),
        ("A. [pause 5s]", frames("A", 3) + bytes(12 * FRAME), "limit"),
        ("A. [pause 1.6s]", frames("A", 3) + bytes(12 * FRAME), "stop"),
        ("A. [pause 1.5s] B.", frames("A", 3) + bytes(72_000), "limit"),
        ("A. [pause 1.25s] B. [pause 1s] C.", frames("A", 3) + bytes(60_000) + frames("B", 2), "limit"),
    ],
    ids=["opening pause", "closing pause", "exactly", "under a frame left", "second job"],
)
def test_pauses_count_towards_the_limit(stream, text, audio, ending):
    request = run(text, max_seconds=2, stream=stream)
    assert (audio_of(request), request.ending) == (audio, ending)


def test_a_limit_replaces_the_guard_and_requires_only_the_lesser():
    pool = Puppets()
    request = pool.submit("A. [pause 2s] B.", max_seconds=60, stream=True)
    guard = LONG_FORM.guard_frames((first := pool.job(request)).turns)
    speak(pool, first, count=400)
    while request.take():
        pass
    assert [(job.max_frames, job.required_frames) for job in (first, pool.job(request))] == [(450, guard), (35, 35)]


def test_a_job_that_started_ahead_is_cut_to_what_the_earlier_ones_left():
    request = run("A. [pause 0s] B. [pause 0s] C.", count=200, max_seconds=40)
    assert (audio_of(request), request.ending) == (frames("A", 200) + frames("B", 100), "limit")
    assert [(caption.end, caption.text) for caption in request.captions] == [(200 / 7.5, "A."), (40, None)]


def test_a_request_fails_at_the_longest_allowed_with_its_pauses_counted(monkeypatch):
    monkeypatch.setattr("workerpool.pool.recording.MAX_SECONDS", 2)
    chunks = []
    with pytest.raises(EngineError, match=r"Passage 2 \('B.'\).*12 hours"):
        chunks.extend(run("A. [pause 1s] B.", count=4, stream=True))
    assert b"".join(chunks) == frames("A", 4) + bytes(SECOND) + frames("B", 3)


def test_one_failed_job_fails_its_request_and_frees_the_rest():
    pool = Puppets()
    first, second = pool.jobs(request := pool.submit("A. [pause 1s] B."))
    pool.say(pool.workers[0], Failed(second.id, "It broke."))
    assert isinstance(request.error, EngineError)
    assert (pool.workers[0].link[-1], pool.workers[0].jobs) == (Cancel(first.id), {})


def test_an_opening_pause_waits_for_a_worker_so_that_a_refusal_comes_first():
    pool = Puppets(queue_timeout=5)
    request = pool.submit("[pause 30s] A.", stream=True)
    assert (request.take(), pool.job(request).buffered_seconds) == (b"", 30)
    pool.wait(6)
    with pytest.raises(Unavailable):
        request.take()


def test_an_hour_of_silence_takes_no_memory_and_holds_back_the_next_job():
    pool = Puppets()
    request = pool.submit("A." + "[pause 30s]" * 120 + "B.", stream=True)
    tracemalloc.start()
    try:
        speak(pool, pool.job(request))
        assert not pool.jobs(request)
        size = sum(map(len, iter(request.take, b"")))
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
    assert (size, pool.job(request).turns[0].text) == (3 * FRAME + 3600 * SECOND, "B.")


def test_interleaved_jobs_join_in_order_through_one_file_in_constant_memory():
    pool, draw, letters = Puppets(workers=2), random.Random(0), "ABCDEFGHIJKLMNOPQRSTUVWXYZ" * 3
    files = psutil.Process().num_fds()
    request = pool.submit(" [pause 2ms] ".join(letters), format="pcm")
    left = {}
    tracemalloc.start()
    try:
        while jobs := pool.jobs(request):
            job = draw.choice(jobs)
            pool.say(pool.holder(job), Audio(job.id, frames(job.turns[0].text, 20)))
            left[job.id] = left.get(job.id, 4) - 1
            if not left[job.id]:
                pool.finish(job)
        assert tracemalloc.get_traced_memory()[1] < 12_000_000  # Of 40 MB.
    finally:
        tracemalloc.stop()
    assert psutil.Process().num_fds() <= files + 1
    assert audio_of(request) == bytes(96).join(frames(letter, 80) for letter in letters)


def test_only_a_dead_workers_jobs_run_again():
    pool = Puppets(workers=2)
    request = pool.submit("A. [pause 0s] B. [pause 0s] C.", format="pcm")
    first, second, third = pool.jobs(request)
    speak(pool, first)
    pool.begin(second, pcm=frames("B", 2))
    pool.begin(third, pcm=frames("x", 50))
    pool.lose(pool.holder(third))
    assert (pool.jobs(request), request.state) == ([second, third], State.RUNNING)
    speak(pool, third)
    pool.finish(second)
    assert audio_of(request) == frames("A", 3) + frames("B", 2) + frames("C", 3)


@pytest.mark.parametrize("reads", [1, 2])
def test_a_streams_job_runs_again_only_if_none_of_its_audio_was_read(reads):
    pool = Puppets()
    request = pool.submit("A. [pause 0.6s] B.", stream=True)
    speak(pool, pool.job(request))
    pool.begin(request, pcm=frames("x", 2))
    audio = b"".join(request.take() for _ in range(reads))
    pool.lose(pool.workers[0])
    pool.wait(1)
    if reads == 2:
        assert isinstance(request.error, Unavailable)
    else:
        speak(pool, pool.job(request))
        assert audio + audio_of(request) == frames("A", 3) + bytes(28_800) + frames("B", 3)


def test_a_streams_next_job_knows_what_its_listener_still_has():
    pool = Puppets()
    request = pool.submit("A. [pause 4s] B. [pause 1s] C.", stream=True, speed=2)
    buffered = [pool.job(request).buffered_seconds]
    for wait in 1, 50:
        pool.begin(request, seconds=10)
        list(iter(request.take, b""))
        pool.wait(wait)
        pool.finish(request)
        buffered.append(pool.job(request).buffered_seconds)
    assert (buffered, pool.job(request).listener) == ([0, 6, 0.5], True)
