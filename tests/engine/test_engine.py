"""What holds for every family, and the long-form one's own rules."""

import hashlib
import itertools
from unittest import mock

import msgspec
import numpy as np
import pytest
import torch

from tests import parity
from tests.engine.blocks import kv_blocks
from tests.support import READBACK
from tools import parity_cases
from tools.readback import text_of
from tools.rig import Rig, torch_products
from workerpool.engine.scheduling.admission import _swap_out
from workerpool.engine.scheduling.costs import Cost
from workerpool.engine.sequence import State
from workerpool.messages import Failed, Prefilled, Stats, Voice
from workerpool.model import kernels

FAMILIES = {
    "longform": (parity_cases.CHECKPOINT, parity_cases.VOICES, parity_cases.CASES),
    "realtime": (parity_cases.REALTIME_CHECKPOINT, parity_cases.REALTIME_VOICES, parity_cases.REALTIME_CASES),
}
each_family = pytest.mark.parametrize(("model", "voices", "cases"), FAMILIES.values(), ids=FAMILIES)


def said(pcm):
    return text_of(np.frombuffer(pcm, "<i2"))


def snr(wanted, got):
    return parity_cases.snr(np.frombuffer(wanted, "<i2"), np.frombuffer(got, "<i2"))


def stats(rig):
    return [event for event in rig.events if isinstance(event, Stats)]


@pytest.fixture
def rig(tones):
    made = Rig(READBACK, tones, batch_per_worker=4)
    yield made
    assert (made.engine.cache.available, len(made.engine.slots.free)) == (made.engine.cache.blocks, 8)


@each_family
def test_a_slot_and_blocks_poisoned_with_nan_affect_neither_their_next_owner_nor_a_neighbour(model, voices, cases):
    rig, case = Rig(model, voices), parity_cases.options(cases[1]) | {"max_frames": 15}
    clean, engine = rig.say(**case), rig.engine
    neighbour, victim = rig.add(**case), rig.add(**case)
    while not rig.audio[victim]:
        rig.step()
    slot, blocks = engine.sequences[victim].slot, engine.sequences[victim].blocks.owned
    engine.slots.inputs[slot] = engine.slots.codec_state[slot] = engine.cache.kv[:, :, blocks] = torch.nan
    while victim not in rig.endings:
        rig.step()
    assert "not a number" in rig.endings[victim].reason

    heir = rig.add(**case)
    while not rig.audio[heir]:
        rig.step()
    assert (engine.sequences[heir].slot, engine.sequences[heir].blocks.owned) == (slot, blocks)
    rig.finish()
    assert min(snr(clean, rig.audio[heir]), snr(clean, rig.audio[neighbour])) > 70


@each_family
def test_a_sequence_that_is_swapped_out_at_every_step_gives_upstreams_audio(model, voices, cases):
    rig = Rig(model, voices)
    sequence = rig.engine.sequences[job := rig.add(**parity_cases.options(cases[1]))]
    while job not in rig.endings:
        if sequence.blocks and any(sequence.lengths):
            _swap_out(sequence, rig.engine.cache)
            rig.engine.cache.kv[:, :, :200] = torch.nan
        rig.step()
    assert parity.score(cases[1], rig.audio[job]) > 75


@each_family
def test_blocks_from_a_prefill_worker_give_upstreams_audio_with_no_voice_looked_up(model, voices, cases):
    prefill, decode, options = (
        Rig(model, voices, "prefill"),
        Rig(model, voices, "decode"),
        parity_cases.options(cases[1]),
    )
    assert prefill.say(**options) == b""
    [handed] = [event.kv for event in prefill.events if isinstance(event, Prefilled)]
    assert parity.score(cases[1], decode.say(**options, kv=handed)) > 75
    assert sum(each.cache_hits + each.cache_misses for each in stats(decode)) == 0


def test_a_voice_that_makes_nan_fails_alone(rig):
    data = np.full(25_600, np.nan, np.float32).tobytes()
    bad = msgspec.structs.replace(rig.job("Hm."), voices=[Voice("bad", hashlib.sha1(data).hexdigest(), data, 8)])
    rig.engine.add(bad)
    assert said(rig.say("Fine.", voice="a")) == "Fine."
    assert isinstance(rig.endings[bad.id], Failed)


@pytest.mark.parametrize("is_async", [False, True])
def test_running_out_of_memory_fails_only_the_request_that_cannot_run_alone(rig, monkeypatch, is_async):
    texts = ["First one.", "Greedy one.", "Third one.", "Fourth one."]
    ids = [rig.add(text, voice="a") for text in texts]
    while not all(rig.audio[job] for job in ids):
        rig.step()
    greedy, start_frame = rig.engine.sequences[ids[1]], rig.family.start_frame

    def start_unless_greedy(sequences):
        if greedy in sequences:
            torch.empty(2**60, dtype=torch.uint8)
        return start_frame(sequences)

    monkeypatch.setattr(rig.family, "start_frame", start_unless_greedy)
    monkeypatch.setattr(rig.family, "is_async", is_async)
    rig.finish()
    assert "out of memory" in rig.endings[ids[1]].reason
    assert [said(rig.audio[ids[index]]) for index in (0, 2, 3)] == [texts[index] for index in (0, 2, 3)]


def test_a_prefill_that_runs_out_of_memory_goes_on_in_smaller_pieces(rig, monkeypatch):
    prefill, sizes = rig.family.prefill, []

    def small_prefill(sequences, tokens):
        sizes.append(tokens)
        if tokens > 3:
            torch.empty(2**60, dtype=torch.uint8)
        return prefill(sequences, tokens)

    monkeypatch.setattr(rig.family, "prefill", small_prefill)
    assert said(rig.say("Piece by piece.", voice="a")) == "Piece by piece."
    assert max(sizes) > 3


def test_late_in_a_long_prompt_a_pass_still_takes_a_sentence_of_tokens(rig, monkeypatch):
    monkeypatch.setattr("workerpool.engine.scheduling.scheduler.MOST_TOKENS", 32)
    sequence = rig.engine.sequences[job := rig.add("Some words go here. " * 100, voice="a", max_frames=1)]
    while sequence.prefill_left > 100:
        rig.step()
    before = sequence.prefill_left
    rig.step()
    assert before - sequence.prefill_left == 32
    rig.engine.cancel(job)


def test_a_cancelled_request_frees_its_slot_and_blocks_at_any_stage(rig):
    for steps in range(7):
        job = rig.add("Never mind.", voice="abcd"[steps % 4])
        for _ in range(steps):
            rig.step()
        rig.engine.cancel(job)
        assert not rig.engine.sequences
    assert said(rig.say("Still here.", voice="c")) == "Still here."


def test_a_prefix_is_finished_by_another_user_when_the_first_is_cancelled(rig, monkeypatch):
    monkeypatch.setattr("workerpool.engine.scheduling.scheduler.MOST_TOKENS", 4)
    first, second = rig.add("Never mind.", voice="b"), rig.add("Still here.", voice="b")
    for _ in range(5):
        rig.step()
    assert not rig.engine.sequences[first].blocks.prefix.filled
    rig.engine.cancel(first)
    rig.finish()
    assert said(rig.audio[second]) == "Still here."


def test_a_paused_request_takes_no_row_and_goes_on_where_it_was(rig):
    job = rig.add("Hold that thought.", voice="a", listener=True)
    while len(rig.audio[job]) < 20_000:
        rig.step()
    rig.engine.pause(job, True)
    before = rig.audio[job]
    assert said(rig.say("Meanwhile.", voice="b")) == "Meanwhile."
    assert rig.audio[job] == before
    rig.engine.pause(job, False)
    rig.finish()
    assert said(rig.audio[job]) == "Hold that thought."


@pytest.mark.parametrize("frames", [1, 7])
def test_a_job_ends_at_max_frames(rig, frames):
    assert len(rig.say("Far more words than there is time for.", voice="a", max_frames=frames)) == 6400 * frames
    assert rig.endings[0].ending == "length"


def test_max_frames_reserves_no_memory(rig):
    peaks = []
    for limit in ({}, {"max_frames": 300_000}):
        rig.events.clear()
        assert said(rig.say("Only a few words.", voice="a", **limit)) == "Only a few words."
        peaks.append(max(each.kv_used for each in stats(rig)))
    assert 0 < peaks[0] == peaks[1] < 400


def test_users_of_one_voice_share_its_full_blocks(rig):
    ids = [rig.add(f"Turn {number}.", voice="a") for number in range(2)]
    rig.step()
    first, second = (rig.engine.sequences[job] for job in ids)
    shared = set(first.blocks.tables[0]) & set(second.blocks.tables[0])
    assert len(shared) == first.prefix_lengths[0] // 16 > 0
    rig.finish()
    assert [said(rig.audio[job]) for job in ids] == ["Turn 0.", "Turn 1."]


def test_marks_that_do_not_match_the_turns_name_no_turn():
    rig = Rig(parity_cases.CHECKPOINT, parity_cases.VOICES)
    rig.say(**parity_cases.options(parity_cases.CASES[2]))  # Three turns, four marks.
    assert [(s.end // 3200, s.turn) for s in rig.endings[0].segments] == [(8, None), (20, None), (25, None), (46, None)]


def test_prefill_in_small_pieces_and_a_cache_hit_change_the_audio_by_rounding_only(monkeypatch):
    monkeypatch.setattr("workerpool.engine.scheduling.scheduler.MOST_TOKENS", 3)
    rig, case = Rig(parity_cases.CHECKPOINT, parity_cases.VOICES), parity_cases.CASES[5]
    miss, hit = rig.say(**parity_cases.options(case)), rig.say(**parity_cases.options(case))
    assert min(parity.score(case, miss), parity.score(case, hit)) > 75
    assert (sum(s.cache_misses for s in stats(rig)), sum(s.cache_hits for s in stats(rig))) == (1, 1)


def test_cached_prefixes_are_bounded_and_keyed_by_content(rig, monkeypatch):
    def misses(*voices):
        rig.events.clear()
        for voice in voices:
            rig.engine.add(msgspec.structs.replace(rig.job("A.", max_frames=1), voices=[voice]))
            rig.finish()
        return sum(each.cache_misses for each in stats(rig))

    a, b, c = map(rig.library.get, "abc")
    length = rig.family.sequence(rig.job("A.", voice="a")).prefix_lengths[0]
    monkeypatch.setattr("workerpool.engine.kv_cache.CACHED_POSITIONS", 2 * (length + 15))
    assert misses(a, msgspec.structs.replace(a, name="renamed"), msgspec.structs.replace(b, name="a"), a) == 2
    assert misses(c, a, b) == 2


@pytest.fixture
def cramped(tones):
    with kv_blocks(40):
        return Rig(READBACK, tones, batch_per_worker=4)


def test_requests_wait_for_blocks_and_one_that_can_never_fit_is_refused(cramped):
    texts = [f"Turn {number} has rather more words in it than the usual turn." for number in range(5)]
    ids = [cramped.add(text, voice="a") for text in texts]
    huge = cramped.add("x" * 600, voice="a", normalize=False)
    cramped.step()
    assert cramped.endings[huge].callers_fault
    assert cramped.engine.sequences[ids[-1]].state is State.WAITING
    cramped.finish()
    assert [said(cramped.audio[job]) for job in ids] == texts


@pytest.mark.parametrize("reason", ["a listener comes", "it is paused"])
@pytest.mark.parametrize("disk_is_full", [False, True])
def test_a_book_that_fills_the_memory_is_swapped_out_when(reason, disk_is_full, cramped, monkeypatch):
    if disk_is_full:
        monkeypatch.setattr("tempfile.TemporaryFile", mock.Mock(side_effect=OSError("No space left on device")))
    text = "A chapter that goes on and on and on. " * 2 + "The end."
    book = cramped.add(text, voice="a")
    while len(cramped.audio[book]) < 60 * 6400:
        cramped.step()
    cramped.engine.pause(book, reason == "it is paused")
    before, other = cramped.audio[book], cramped.add(text, voice="b", listener=reason == "a listener comes")
    while other not in cramped.endings:
        cramped.step()
    assert (cramped.audio[book], cramped.engine.sequences[book].blocks) == (before, None)
    cramped.engine.pause(book, False)
    cramped.finish()
    assert said(cramped.audio[book]) == said(cramped.audio[other]) == text


def test_a_listener_who_is_playing_is_not_swapped_out_for_an_older_one_who_is_not(cramped):
    long, short = "A chapter that goes on and on and on. " * 3 + "The end.", "Here is one of the many who are waiting."
    first = cramped.add(short, voice="a", listener=True)
    waiting = cramped.add(long, voice="b", listener=True, max_frames=130)
    while len(cramped.audio[first]) < 10 * 6400:
        cramped.step()
    playing = cramped.add(short, voice="a", listener=True)
    while playing not in cramped.endings:
        assert not cramped.audio[waiting]
        cramped.step()
    assert first in cramped.endings
    cramped.finish()
    assert said(cramped.audio[waiting]) == long


@pytest.mark.parametrize(("seconds", "finishes"), [(0, True), (10**6, False)])
def test_a_file_that_has_starved_gets_its_blocks_though_listeners_keep_coming(cramped, monkeypatch, seconds, finishes):
    monkeypatch.setattr("workerpool.engine.scheduling.admission.STARVED_SECONDS", seconds)
    clock = itertools.count(step=0.005).__next__  # Who runs depends on the time, so it must not be this machine's.
    monkeypatch.setattr("workerpool.engine.engine.time", mock.Mock(monotonic=clock))
    monkeypatch.setattr("workerpool.engine.engine.wait_for", lambda device: clock())
    cramped.engine.scheduler.prefill, cramped.engine.scheduler.decode = Cost(0.005, 1e-4), Cost(0.01, 0.002)
    listeners = [cramped.add("Here is one of the many.", voice="a", listener=True)]
    book = cramped.add("A chapter that goes on and on and on. " * 2 + "The end.", voice="b")
    for _ in range(250):
        if sum(job not in cramped.endings for job in listeners) < 2:
            listeners.append(cramped.add("Here is another.", voice="a", listener=True))
        cramped.step()
    assert (book in cramped.endings) == finishes


@each_family
def test_lower_precisions_stay_near_float32_one_step_from_the_same_inputs(model, voices, cases, tmp_path):
    def first_frames(**settings):
        rig = Rig(narrow_model, voices, **settings)
        return [rig.say(**parity_cases.options(case), max_frames=1) for case in cases]

    narrow_model = parity_cases.rewritten(tmp_path, parity_cases.in_bfloat16, model)
    exact, int8 = first_frames(dtype="float32"), first_frames(quantize="int8")
    with torch_products(torch.bfloat16):
        narrow = first_frames(no_compile=True)
    for frames in (narrow, int8):
        assert 25 < min(map(snr, exact, frames)) < 70
    gain = -3 if kernels.best().target == "AMX" else 10  # AMX multiplies in bfloat16.
    assert min(map(snr, exact, first_frames())) > min(map(snr, exact, narrow)) + gain


def test_a_bfloat16_checkpoint_embeds_the_rounded_timestep(tmp_path):
    rounded, exact = (
        Rig(model, parity_cases.VOICES, dtype="float32").family.model.head.time_embeddings
        for model in (parity_cases.rewritten(tmp_path, parity_cases.in_bfloat16), parity_cases.CHECKPOINT)
    )
    torch.testing.assert_close(rounded[899], exact[900])
    assert not torch.allclose(exact[899], exact[900], atol=1e-3)
