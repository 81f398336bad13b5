"""The Realtime family's own rules."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import parity
from tools import parity_cases
from tools.rig import Rig
from workerpool.engine.scheduling.costs import Cost
from workerpool.engine.scheduling.scheduler import Scheduler
from workerpool.engine.sequence import State
from workerpool.messages import Append, Audio, Stats, Turn

CASES = parity_cases.REALTIME_CASES
by_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])


@pytest.fixture(scope="module")
def rig():
    return Rig(parity_cases.REALTIME_CHECKPOINT, parity_cases.REALTIME_VOICES)


def add_open(rig, case):
    return rig.add(**parity_cases.options(case), turns=[Turn(0, "")], final=False)


@by_case
def test_its_tokens_are_upstreams(rig, case):
    assert rig.family.sequence(rig.job(**parity_cases.options(case))).tokens == case["text_ids"]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.lists(st.sampled_from([*"the ,.!\n'sé好9", "e\u0301", " the", "<|endoftext|>"])).map("".join)))
def test_text_in_any_pieces_has_the_tokens_of_the_whole(rig, pieces):
    sequence = rig.family.sequence(rig.job("A", voice="wren", turns=[Turn(0, "")], final=False))
    for piece in pieces:
        sequence.append(piece, final=False)
    sequence.append("", final=True)
    assert sequence.tokens == rig.family.sequence(rig.job("A", voice="wren", turns=[Turn(0, "".join(pieces))])).tokens


@by_case
def test_text_that_comes_a_letter_at_a_time_gives_the_same_samples(rig, case):
    whole, job = rig.say(**parity_cases.options(case)), add_open(rig, case)
    for letter in case["script"]:
        rig.engine.append(Append(job, letter, False, 100))
        rig.finish()
        assert rig.engine.sequences[job].state is State.WAITING_FOR_TEXT
    early = len(rig.audio[job])
    assert early == rig.engine.sequences[job].frames * 6400  # No frame is held back while it waits.
    rig.engine.append(Append(job, "", True, 100))
    rig.finish()
    assert parity_cases.snr(*(memoryview(pcm).cast("h") for pcm in (whole, rig.audio[job]))) > 85
    assert early > 0 or case["name"] in ("short", "unguided")


def test_the_end_classifier_is_ignored_until_all_text_is_in(rig, monkeypatch):
    monkeypatch.setattr(rig.family.model.end_classifier, "forward", lambda hidden: torch.ones(len(hidden), 1))
    case = CASES[2]
    job = rig.add(**parity_cases.options(case))
    rig.finish()
    assert len(case["text_ids"]) == 14  # Two whole windows, and a frame after the third.
    assert (len(rig.audio[job]) // 6400, rig.endings[job].ending) == (13, "stop")


def sizes_of_audio(rig, **options):
    rig.events.clear()
    rig.say(**parity_cases.options(CASES[1]), **options)
    return [len(event.pcm) // 6400 for event in rig.events if isinstance(event, Audio)]


def test_frames_are_decoded_several_at_once_but_the_first_alone(rig):
    assert sizes_of_audio(rig) == [1, 1, 2, 3, 4, 6, 6, 1]


def test_on_a_crowded_worker_a_listener_starts_with_four_frames(rig, monkeypatch):
    monkeypatch.setattr(rig.engine, "scheduler", Scheduler(8, 5, Cost(1e-3, 1e-5), Cost(0.08, 0.02)))
    monkeypatch.setattr(Cost, "observe", lambda *_: None)
    early = rig.add(**parity_cases.options(CASES[1]), listener=True)
    while not rig.audio[early]:
        rig.step()
    late = rig.add(**parity_cases.options(CASES[1]), listener=True)
    first = len(rig.audio[early])
    while not rig.audio[late]:
        rig.step()
    assert (first, len(rig.audio[late])) == (6400, 4 * 6400)
    rig.finish()
    assert parity.score(CASES[1], rig.audio[late]) > 75


@pytest.mark.parametrize(("step_seconds", "most"), [(0.01, 6), (0.125, 2)])
def test_a_listeners_frames_are_held_back_past_two_only_if_its_buffer_allows(rig, monkeypatch, step_seconds, most):
    def now():
        return step_seconds * sum(isinstance(event, Stats) for event in rig.events)

    monkeypatch.setattr("workerpool.engine.engine.time", SimpleNamespace(monotonic=now))
    monkeypatch.setattr(rig.engine, "scheduler", Scheduler(8, 5, Cost(1e-3, 1e-5), Cost(step_seconds, 1e-4)))
    monkeypatch.setattr(Cost, "observe", lambda *_: None)
    assert max(sizes_of_audio(rig, listener=True)) == most
