"""The jobs that a script becomes."""

import hashlib
import random
import unicodedata

import msgspec
import pytest

from tests.long_form import dialogue, script_of
from tests.pool.puppets import LONG_FORM, ONE_SPEAKER, Puppets
from workerpool import InvalidRequest
from workerpool.messages import Turn

VOICES = ["hazel", "rowan", "ivy", "oak"]


def with_context(model, context):
    return msgspec.structs.replace(model, context=context)


def jobs_of(model, text, flags=None, **options):
    pool, jobs = Puppets(model, **flags or {}), []
    request = pool.submit(text, stream=True, **options)
    while not request.ended.is_set():
        jobs.append(pool.job(request))
        pool.finish(request)
    return jobs


def positions(job, model):
    text = sum(len(unicodedata.normalize("NFC", turn.text).encode()) + model.turn_positions for turn in job.turns)
    return sum(voice.positions for voice in job.voices) + text + model.guard_frames(job.turns)


def spoken(jobs):
    return [(job.voices[turn.speaker].name, turn.text) for job in jobs for turn in job.turns]


@pytest.mark.parametrize("speakers", [2, 4])
@pytest.mark.parametrize("seed", range(3))
def test_every_job_fits_and_every_turn_keeps_its_voice(speakers, seed):
    model, turns = msgspec.structs.replace(LONG_FORM, context=2000, speakers=speakers), dialogue(5000, seed)
    jobs = jobs_of(model, script_of(turns), voice=VOICES)
    assert spoken(jobs) == [(VOICES["abcd".index(voice)], text) for voice, text in turns]
    assert len(jobs) < len(turns) / 1.5
    for job in jobs:
        names = [voice.name for voice in job.voices]
        assert positions(job, model) <= model.context
        assert names == sorted(names, key=VOICES.index)
        assert {turn.speaker for turn in job.turns} == set(range(len(names))) <= set(range(speakers))
        assert job.max_frames == job.required_frames == model.guard_frames(job.turns)


def test_a_job_is_cut_exactly_where_the_context_ends():
    text = "Speaker 1: \u0958 is longer once composed.\nSpeaker 2: Room 101."
    [whole] = jobs_of(LONG_FORM, text, normalize=False)
    needed = positions(whole, LONG_FORM)
    assert [len(jobs_of(with_context(LONG_FORM, n), text, normalize=False)) for n in (needed, needed - 1)] == [1, 2]


def test_the_first_job_has_the_seed_and_later_ones_derive_theirs():
    derived = [int.from_bytes(hashlib.sha256(f"7/{number}".encode()).digest()[:4]) for number in (1, 2)]
    assert [job.seed for job in jobs_of(LONG_FORM, "[pause 1s] A. [pause 0s] B. [pause 1s] C.", seed=7)] == [
        7,
        *derived,
    ]


@pytest.mark.parametrize(
    ("flags", "options", "wanted"),
    [
        ({}, {}, (5, 1.5)),
        ({"ddpm_steps": 7, "cfg_scale": 0}, {}, (7, 0)),
        ({"ddpm_steps": 7, "cfg_scale": 2}, {"ddpm_steps": 3, "cfg_scale": 0}, (3, 0)),
    ],
)
def test_steps_and_guidance_are_the_requests_or_the_servers_or_the_models(flags, options, wanted):
    [job] = jobs_of(ONE_SPEAKER, "Hi.", flags, **options)
    assert (job.steps, job.cfg_scale) == wanted


@pytest.mark.parametrize("model", [LONG_FORM, ONE_SPEAKER], ids=["long form", "one speaker"])
def test_a_turn_that_may_not_be_cut_is_left_to_the_worker_unless_its_guard_cannot_fit(model):
    model, doubtful, hopeless = with_context(model, 1000), "word " * 150 + "end", "word " * 300 + "end"
    [job] = jobs_of(model, doubtful, normalize=False)
    assert (job.turns, positions(job, model) > 1000) == ([Turn(0, doubtful)], True)
    with pytest.raises(InvalidRequest, match="Split it"):
        jobs_of(model, hopeless, normalize=False)
    [job] = jobs_of(model, hopeless, normalize=False, max_seconds=2)
    assert job.max_frames == job.required_frames == 15


def test_with_one_speaker_each_labelled_turn_is_one_job():
    long = " ".join(["This sentence is part of a long turn."] * 40)
    jobs = jobs_of(ONE_SPEAKER, f"Speaker 2: {long}\nSpeaker 2: Again.\nSpeaker 1: Yes.\nAnd no.", voice=VOICES)
    assert [len(job.turns) for job in jobs] == [len(job.voices) for job in jobs] == [1, 1, 1]
    assert spoken(jobs) == [("rowan", long), ("rowan", "Again."), ("hazel", "Yes. And no.")]


def test_with_one_speaker_a_text_past_the_context_is_cut_between_sentences():
    text = " ".join(text for _, text in dialogue(20_000))
    jobs = jobs_of(ONE_SPEAKER, text)
    assert " ".join(text for _, text in spoken(jobs)) == text
    assert all(text.endswith(".") for _, text in spoken(jobs))
    assert all(0.7 * 8192 < positions(job, ONE_SPEAKER) <= 8192 for job in jobs[:-1])


@pytest.mark.parametrize("pieces", [["word "], ["漢", "字"], ["e\u0301", "9"], ["Yes. ", "- ", "... ", "no "]], ids=str)
def test_a_text_with_few_places_to_cut_still_fits_and_loses_nothing(pieces):
    model, text = with_context(ONE_SPEAKER, 700), "".join(random.Random(0).choices(pieces, k=900))
    [whole], jobs = jobs_of(with_context(model, 10**5), text), jobs_of(model, text)
    assert "".join(text for _, text in spoken(jobs)).replace(" ", "") == whole.turns[0].text.replace(" ", "")
    assert all(positions(job, model) <= 700 for job in jobs)
