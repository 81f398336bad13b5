import hashlib
import itertools

import msgspec
import numpy as np
import pytest
import torch

from tests import parity
from tests.engine.rig import Rig, bfloat16_products
from tests.fixtures.readback.reader import text_of
from tests.support import READBACK
from workerpool.engine import reading
from workerpool.engine.costs import Cost, Costs
from workerpool.engine.generations import voice_frames
from workerpool.messages import Failed, Finished, Stats, Voice
from workerpool.model.prompt import prefix_ids


def said(pcm):
    return text_of(np.frombuffer(pcm, "<i2"))


def snr(wanted, got):
    return parity.snr(np.frombuffer(wanted, "<i2"), np.frombuffer(got, "<i2"))


@pytest.fixture
def rig(tones):
    made = Rig(READBACK, tones, batch_per_worker=4)
    yield made
    assert (made.engine.scheduler.places_used, len(made.engine.free_slots)) == (0, 8)


@pytest.mark.parametrize("model", [READBACK, parity.CHECKPOINT], ids=["readback", "parity"])
def test_a_slot_poisoned_with_nan_does_not_affect_its_next_owner_or_its_neighbour(model):
    rig, case = (
        Rig(model, parity.VOICES, memory_per_worker="100MiB"),
        parity.options(parity.CASES[0]) | {"max_seconds": 2},
    )
    clean = rig.say(**case)
    neighbour, victim = rig.add(**case), rig.add(**case)
    while not rig.audio[victim]:
        rig.step()
    run, step = rig.engine.runs[victim], rig.engine.stepper
    slot, start = run.slot, run.task.start
    step.inputs[slot] = step.codec_state[slot] = step.kv[:, :, start : start + run.task.places] = torch.nan
    rig.step()
    assert "not a number" in rig.endings[victim].reason

    heir = rig.add(**case)
    rig.step()
    assert (rig.engine.runs[heir].slot, rig.engine.runs[heir].task.start) == (slot, start)
    rig.finish()
    assert snr(clean, rig.audio[heir]) > 70
    assert snr(clean, rig.audio[neighbour]) > 70


def test_a_voice_that_makes_nan_fails_alone(rig):
    samples = np.full(24_000, np.nan, np.float32).tobytes()
    bad = msgspec.structs.replace(rig.job("Hm."), voices=[Voice("bad", hashlib.sha1(samples).hexdigest(), samples)])
    rig.engine.add(bad)
    assert said(rig.say("Fine.", voice="a")) == "Fine."
    assert isinstance(rig.endings[bad.id], Failed)


def test_running_out_of_memory_fails_only_the_request_that_cannot_run_alone(rig, monkeypatch):
    texts = ["First one.", "Greedy one.", "Third one.", "Fourth one."]
    ids = [rig.add(text, voice="a") for text in texts]
    while not all(rig.audio[job] for job in ids):
        rig.step()
    step, greedy = rig.engine.stepper, rig.engine.runs[ids[1]].slot
    codec = step.codec

    def hungry(slots, *rest):
        if greedy in slots:
            torch.empty(2**60, dtype=torch.uint8)
        return codec(slots, *rest)

    monkeypatch.setattr(step, "codec", hungry)
    rig.finish()
    assert "out of memory" in rig.endings[ids[1]].reason
    assert [said(rig.audio[ids[index]]) for index in (0, 2, 3)] == [texts[index] for index in (0, 2, 3)]


def test_a_cancelled_request_frees_its_place_at_any_stage(rig):
    for steps in range(7):
        job = rig.add("Never mind.", voice="abcd"[steps % 4])
        for _ in range(steps):
            rig.step()
        rig.engine.cancel(job)
        assert not rig.engine.runs
    assert said(rig.say("Still here.", voice="c")) == "Still here."


def test_a_paused_request_takes_no_row_and_goes_on_where_it_was(rig):
    job = rig.add("Hold that thought.", voice="a", stream=True)
    while len(rig.audio[job]) < 20_000:
        rig.step()
    rig.engine.pause(job, True)
    before = rig.audio[job]
    assert said(rig.say("Meanwhile.", voice="b")) == "Meanwhile."
    assert rig.audio[job] == before
    rig.engine.pause(job, False)
    rig.finish()
    assert said(rig.audio[job]) == "Hold that thought."


@pytest.mark.parametrize(("seconds", "frames"), [(0.134, 1), (0.4, 3), (1, 7), (2.8, 21)])
def test_max_seconds_is_a_whole_number_of_frames(rig, seconds, frames):
    assert len(rig.say("Far more words than there is time for.", voice="a", max_seconds=seconds)) == 6400 * frames
    assert rig.endings[0].ending == "limit"


def test_a_request_ends_at_the_longest_allowed_with_its_pauses_counted(rig, monkeypatch):
    monkeypatch.setattr("workerpool.messages.MAX_SECONDS", 2)
    assert said(pcm := rig.say("Go. [pause 1s] And so on for ever.", voice="a")) == "Go. An"
    assert (len(pcm) // 2, rig.endings[0].ending) == (24_000 + 7 * 3200, "guard")


def test_a_pause_is_exact_silence_and_what_follows_has_another_seed(rig):
    pcm = rig.say("Go. [pause 1.5s] Go.", voice="a")
    first, silence, second = pcm[: 4 * 6400], pcm[4 * 6400 : -4 * 6400], pcm[-4 * 6400 :]
    assert silence == bytes(72_000)
    assert first == rig.say("Go.", voice="a")
    assert (said(second), second != first) == ("Go.", True)
    assert [(s.start, s.end, s.turn) for s in rig.endings[0].segments] == [(0, 12_800, 0), (48_800, 61_600, 1)]


def test_marks_that_do_not_match_the_turns_name_no_turn():
    rig = Rig(parity.CHECKPOINT, parity.VOICES)
    rig.say(**parity.options(parity.CASES[2]))  # Three turns, four marks.
    assert [(s.end // 3200, s.turn) for s in rig.endings[0].segments] == [(8, None), (20, None), (25, None), (46, None)]


def test_reading_in_small_pieces_and_a_cache_hit_change_the_audio_by_rounding_only(monkeypatch):
    monkeypatch.setattr("workerpool.engine.reading.MOST_TOKENS", 3)
    rig, case = Rig(parity.CHECKPOINT, parity.VOICES), parity.CASES[5]
    miss, hit = rig.say(**parity.options(case)), rig.say(**parity.options(case))
    assert min(parity.score(case, miss), parity.score(case, hit)) > 75
    stats = [event for event in rig.events if isinstance(event, Stats)]
    assert (sum(s.cache_misses for s in stats), sum(s.cache_hits for s in stats)) == (1, 1)


@pytest.mark.parametrize("seconds", [(1,), (1, 1, 1, 100)])
def test_reading_a_few_layers_at_a_time_changes_the_audio_by_rounding_only(monkeypatch, seconds):
    """Also when a piece that is halfway is overtaken by a whole pass."""
    rig, case = Rig(parity.CHECKPOINT, parity.VOICES), parity.CASES[5]
    rig.say(**parity.options(case), max_seconds=0.14)
    read, turns, halfway = reading.read, itertools.cycle(seconds), []

    def in_little_time(step, speeches, *_):
        served = read(step, speeches, next(turns), Costs(*(Cost(1, 0.05) for _ in range(3))))
        halfway.append(speeches[0].half_read)
        return served

    monkeypatch.setattr(reading, "read", in_little_time)
    assert parity.score(case, rig.say(**parity.options(case))) > 75
    assert any(halfway)


def test_the_prefix_cache_is_bounded_and_keyed_by_content(rig):
    def misses(*voices):
        rig.events.clear()
        for voice in voices:
            rig.engine.add(msgspec.structs.replace(rig.job("A.", max_seconds=0.2), voices=[voice]))
            rig.finish()
        return sum(event.cache_misses for event in rig.events if isinstance(event, Stats))

    a, b, c = (rig.job("A.", voice=name).voices[0] for name in "abc")
    rig.engine.prefixes._places = 2 * len(prefix_ids(rig.engine._tokenizer, [voice_frames(a)]))
    assert misses(a, msgspec.structs.replace(a, name="renamed"), msgspec.structs.replace(b, name="a"), a) == 2
    assert misses(c, a, b) == 2


def test_requests_wait_for_kv_and_one_that_can_never_fit_is_refused(rig):
    rig.engine.scheduler.common_places = 1000
    rig.engine._room = type(rig.engine._room)(65_536, 1000)
    ids = [rig.add(f"Turn {number}.", voice="a") for number in range(4)]
    huge = rig.add("x" * 600, voice="a", normalize=False)
    rig.step()
    assert rig.endings[huge].callers_fault
    assert len(rig.engine.scheduler.waiting) == 2
    rig.finish()
    assert [said(rig.audio[job]) for job in ids] == [f"Turn {number}." for number in range(4)]
    assert all(isinstance(rig.endings[job], Finished) for job in ids)


@pytest.mark.compiler
def test_workers_of_one_host_map_the_same_converted_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("workerpool.engine.budget.cache_folder", lambda: tmp_path)
    case, stamps = parity.CASES[1], []
    for _ in range(2):
        rig = Rig(parity.CHECKPOINT, parity.VOICES, sharers=2)
        stamps.append({path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.float32")})
        assert parity.score(case, rig.say(**parity.options(case))) >= 60
    assert stamps[0] == stamps[1] != {}
    assert rig.engine.stepper.model.language.outputs[0].mlp.up.packed.untyped_storage().resizable() is False


def test_lower_precisions_stay_near_float32_one_step_from_the_same_inputs(tmp_path, monkeypatch):
    monkeypatch.setattr("workerpool.engine.budget.cache_folder", lambda: tmp_path / "cache")

    def first_frames(**settings):
        rig = Rig(model, parity.VOICES, **settings)
        return [rig.say(**parity.options(case), max_seconds=0.14) for case in parity.CASES]

    model = parity.rewritten(tmp_path, parity.in_bfloat16)
    exact, int8 = first_frames(dtype="float32"), first_frames(quantize="int8")
    with bfloat16_products():
        narrow = first_frames()
    for frames in (narrow, int8):
        assert 25 < min(map(snr, exact, frames)) < 70
    # Workers that share a host use the panel kernel even beside AMX.
    assert min(map(snr, exact, first_frames(sharers=2))) > min(map(snr, exact, narrow)) + 10


def test_a_bfloat16_checkpoint_embeds_the_rounded_timestep(tmp_path):
    rounded, exact = (
        Rig(model, parity.VOICES, dtype="float32").engine.stepper.model.head.time_embeddings
        for model in (parity.rewritten(tmp_path, parity.in_bfloat16), parity.CHECKPOINT)
    )
    torch.testing.assert_close(rounded[899], exact[900])
    assert not torch.allclose(exact[899], exact[900], atol=1e-3)
