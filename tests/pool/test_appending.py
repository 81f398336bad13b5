"""Requests whose text arrives in pieces."""

import random

import msgspec
import pytest

from tests.long_form import dialogue
from tests.pool.puppets import ONE_SPEAKER, Puppets
from workerpool import InvalidRequest, Unavailable
from workerpool.messages import Append, Job, Turn
from workerpool.pool import State
from workerpool.text.script import Passage

SMALL = msgspec.structs.replace(ONE_SPEAKER, context=900)


def append(pool, request, text="", voice="hazel", pause=0.0, continues=True, final=False):
    passages = [Passage([Turn(0, text)] if text else [], pause)] if text or pause else []
    request.append(passages, [pool.library.get(voice)], continues=continues, final=final)


def as_received(link):
    """Each job with all that was appended to it."""
    jobs = {}
    for sent in link:
        if isinstance(sent, Job):
            jobs[sent.id] = (sent.turns[0].text, sent.final, sent.max_frames, sent.voices[0].name, sent.seed)
        elif isinstance(sent, Append):
            text, final, _, *rest = jobs[sent.id]
            assert not final
            jobs[sent.id] = (text + sent.text, sent.final, sent.max_frames, *rest)
    return list(jobs.values())


def work(pool, request):
    """Finish the running job if it has all its text. The result is the audio that could be read."""
    if request.jobs.running and as_received(pool.workers[0].link)[-1][1]:
        pool.begin(request, pcm=b"\1" * 6400)
        pool.finish(request)
    return b"".join(iter(lambda: request.take() or b"", b""))


@pytest.mark.parametrize("seed", range(25))
def test_any_division_of_the_text_gives_the_same_jobs_and_pauses(seed):
    draw, steps, script, voice = random.Random(seed), [], "", None
    for number in range(4):
        voice = draw.choice(["hazel", "rowan"])
        text = " ".join(text for _, text in dialogue(draw.choice([10, 400, 1200]), seed + number))
        text = draw.choice([text, text.replace(".", ""), text.replace(". The", ". Dr. Who? 3. The")])
        pauses = draw.choices([0.25, 0.33333], k=draw.randint(0, 2))
        script += f"{voice}: {text} {''.join(f'[pause {pause}s]' for pause in pauses)}\n"
        words, continues = text.split(), False
        while words:
            size = draw.choice([1, 1, 2, 5, 40, 200])
            steps.append({"text": " ".join(words[:size]), "voice": voice, "continues": continues})
            words, continues = words[size:], True
        steps += [{"pause": pause} for pause in pauses]

    whole, pieces = Puppets(SMALL), Puppets(SMALL)
    wanted = whole.submit(script, stream=True, voice={"hazel": "hazel", "rowan": "rowan"})
    request = pieces.submit(steps[0]["text"], stream=True, voice=steps[0]["voice"], final=False)
    audio = wanted_audio = b""
    for step in steps[1:]:
        append(pieces, request, **step)
        audio += work(pieces, request) if draw.random() < 0.5 else b""
    assert not request.ended.is_set()
    append(pieces, request, final=True)
    for _ in range(50):
        audio, wanted_audio = audio + work(pieces, request), wanted_audio + work(whole, wanted)
    assert as_received(pieces.workers[0].link) == as_received(whole.workers[0].link)
    assert (request.ending, audio) == ("stop", wanted_audio)


def test_an_open_job_grows_by_appends_and_skips_the_prefill_workers():
    pool = Puppets(ONE_SPEAKER, prefill_workers=1)
    job = pool.job(request := pool.submit("One", stream=True, final=False))
    append(pool, request, "two")
    append(pool, request)
    append(pool, request, final=True)
    guard = ONE_SPEAKER.guard_frames([Turn(0, "One two")])
    assert (job.final, pool.workers[1].link) == (False, [])
    assert pool.workers[0].link == [job, Append(job.id, " two", False, guard), Append(job.id, "", True, guard)]
    with pytest.raises(ValueError, match="all its text"):
        append(pool, request, "three")


def test_text_that_comes_while_the_job_waits_or_before_its_rerun_is_kept():
    pool = Puppets(ONE_SPEAKER, batch_per_worker=1)
    first, _ = pool.submit(stream=True), pool.submit(stream=True)
    request = pool.submit("One", stream=True, final=False)
    append(pool, request, "two")
    first.cancel()
    assert pool.job(request).turns == [Turn(0, "One two")]
    append(pool, request, "three")
    pool.begin(request)
    pool.lose(pool.workers[0], killed=True)
    append(pool, request, "four", final=True)
    pool.wait(1)
    assert (pool.job(request).turns, pool.job(request).final) == ([Turn(0, "One two three four")], True)


def test_waiting_for_text_has_no_deadline_but_waiting_for_a_slot_has():
    pool = Puppets(ONE_SPEAKER, batch_per_worker=1, queue_timeout=10)
    unadmitted, between_jobs, queued = (pool.submit("One", stream=True, final=False) for _ in range(3))
    append(pool, between_jobs, pause=1)
    pool.begin(between_jobs)
    pool.finish(between_jobs)
    pool.wait(100)
    assert (pool.ended, type(queued.error)) == ([queued], Unavailable)
    append(pool, unadmitted, final=True)
    append(pool, between_jobs, final=True)
    pool.wait(9)
    assert (unadmitted.state, between_jobs.state) == (State.QUEUED, State.DONE)


def test_text_after_the_limit_is_ignored():
    pool = Puppets(ONE_SPEAKER)
    request = pool.submit("One", stream=True, final=False, max_seconds=2)
    pool.begin(request, seconds=2)
    pool.finish(request, "length")
    append(pool, request, "two", final=True)
    assert (request.ending, len(pool.workers[0].link)) == ("limit", 1)


def test_a_job_that_stops_before_it_has_all_its_text_is_not_passed_off_as_whole():
    pool = Puppets(ONE_SPEAKER)
    pool.begin(request := pool.submit("One", stream=True, final=False))
    request.take()
    pool.finish(request)
    assert "ended too soon" in request.error.message


@pytest.mark.parametrize(("normalize", "words", "hint"), [(False, 2000, "too long"), (True, 220_000, "1 MiB")])
def test_pieces_have_the_limits_of_a_whole_text(normalize, words, hint):
    pool = Puppets(ONE_SPEAKER)
    request = pool.submit("One", stream=True, final=False, normalize=normalize)
    append(pool, request, "word " * words + "end")
    assert (isinstance(request.error, InvalidRequest), hint in request.error.message) == (True, True)
