"""Generations that run away or end too soon."""

import msgspec
import pytest

from tests.pool.puppets import LONG_FORM, Puppets
from tests.pool.test_joining import audio_of, both_ways, frames, speak
from workerpool.engine.sequence import is_too_short
from workerpool.errors import CutSpeech
from workerpool.messages import Cancel, Finished, Pause
from workerpool.pool import State
from workerpool.pool.buffers import SECOND

SCRIPT = "A. [pause 1s] B. [pause 1s] C."
each_fault = pytest.mark.parametrize("ending", ["early", "length"])


def job_for(pool, request, letter):
    return next(job for job in pool.jobs(request) if job.turns[0].text[0] == letter)


def fail(pool, job, ending, count=9):
    pool.begin(job, pcm=frames("x", count))
    pool.finish(job, ending)


@pytest.mark.parametrize(
    ("text", "least", "least_with_a_mark_missing"),
    [("abcd efgh, 1234 ijkl!", 3, 4), ("a" * 13, 4, 5), ("你好かな", 3, 4), ("\u1112\u1161\u11ab" * 4, 3, 4)],
    ids=["letters only", "rounding", "CJK", "decomposed Korean"],
)
def test_the_fewest_frames_for_a_text(text, least, least_with_a_mark_missing):
    for count, missing in (least, False), (least_with_a_mark_missing, True):
        assert [is_too_short(text, made, marks_missing=missing) for made in (count - 1, count)] == [True, False]


@both_ways
@each_fault
@pytest.mark.parametrize("limit", [None, 3600])
def test_only_the_failed_generation_is_made_again_with_other_seeds(stream, ending, limit):
    def seeds_tried():
        pool, seeds = Puppets(), []
        request = pool.submit(SCRIPT, format="pcm", stream=stream, max_seconds=limit)
        speak(pool, job_for(pool, request, "A"))
        for attempt in range(3):
            seeds.append((job := job_for(pool, request, "B")).seed)
            fail(pool, job, ending) if attempt < 2 else speak(pool, job)
        speak(pool, last := job_for(pool, request, "C"))
        assert audio_of(request) == bytes(SECOND).join(frames(letter, 3) for letter in "ABC")
        assert ([caption.text for caption in request.captions], request.ending) == (["A.", "B.", "C."], "stop")
        return [request.seed, *seeds, last.seed]

    assert len(set(seeds := seeds_tried())) == 5
    assert seeds_tried() == seeds


@each_fault
def test_a_third_failure_ends_the_request_and_frees_its_other_jobs(ending):
    pool = Puppets()
    request = pool.submit(SCRIPT)
    for _ in range(3):
        assert request.state is not State.FAILED
        fail(pool, job_for(pool, request, "B"), ending)
    assert request.error.message.startswith("Passage 2 ('B.') was not spoken whole")
    assert (request.error.retryable, request.retakes, pool.workers[0].jobs) == (False, 2, {})
    assert [type(command) for command in pool.workers[0].link[-2:]] == [Cancel, Cancel]


@each_fault
def test_a_generation_that_the_reader_has_begun_fails_after_its_audio(ending):
    pool = Puppets()
    pool.begin(request := pool.submit(SCRIPT, stream=True), pcm=frames("A", 9))
    chunks = [request.take()]
    pool.finish(request, ending)
    with pytest.raises(CutSpeech, match="Passage 1"):
        chunks.extend(request)
    assert (b"".join(chunks), request.retakes) == (frames("A", 9), 0)


def test_a_stream_that_was_paused_by_the_dropped_audio_goes_on():
    pool = Puppets()
    request = pool.submit(stream=True)
    fail(pool, job := pool.job(request), "length", count=300)
    assert Pause(job.id, paused=True) in pool.workers[0].link
    assert (pool.workers[0].link[-1], request.paused_since) == (pool.job(request), None)


@both_ways
def test_a_random_models_limit_is_no_failure(stream):
    pool = Puppets(msgspec.structs.replace(LONG_FORM, endless=True))
    speak(pool, pool.job(request := pool.submit("A.", format="pcm", stream=stream)), count=1000)
    assert (audio_of(request), request.ending) == (frames("A", 81), "limit")


@pytest.mark.parametrize(("seed", "retryable"), [(-1, True), (7, False)])
def test_a_cut_stream_is_worth_sending_again_only_with_a_drawn_seed(seed, retryable):
    pool = Puppets()
    stream = pool.submit("A.", stream=True, seed=seed)
    pool.begin(stream)
    stream.take()
    pool.say(pool.workers[0], Finished(pool.job(stream).id, "early", []))
    assert (stream.error.code, stream.error.retryable) == ("cut_speech", retryable)
