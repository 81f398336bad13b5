"""The scheduler on a fake clock. Steps take longer or shorter than it expects, by a seeded chance."""

import itertools
import random
from collections import defaultdict
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workerpool.engine.scheduling import scheduler
from workerpool.engine.scheduling.costs import Cost
from workerpool.engine.scheduling.scheduler import Prefill, Scheduler, note_audio
from workerpool.engine.sequence import State
from workerpool.units import FRAME_SECONDS

FAST = (0.005, 0.001), (0.015, 0.006)  # Seconds for prefill and for decode: fixed, and for each token or row.
NEARLY_FULL = (0.017, 0.001), (0.046, 0.011)  # As measured on the benchmark's scaled-down model.
GPU = (0.012, 0.00002), (0.006, 0.0001)  # Frames are graphs, and prefill is not.
GRAPHED = (0.004, 0.00001), (0.003, 0.000031)  # An H100's goal: a frame of 3 ms at 1 row, and 11 ms at 256.
SLOW = (0.070, 0.017), (0.130, 0.100)
CLIENT_BUFFER = 0.1  # Seconds.


class Simulated:
    """As much of a sequence as the scheduler sees."""

    needs_text = paused = False

    def __init__(self, at, listener, frames, prompt, speed, buffered_seconds, steps):
        self.job = SimpleNamespace(listener=listener, live=False, arrived=at, speed=speed, steps=steps)
        self.job.buffered_seconds = buffered_seconds
        self.arrived = self.served_at = at
        self.underrun_at = at + buffered_seconds if buffered_seconds else None
        self.wanted, self.prefill_left = frames, prompt

    @property
    def state(self):
        if self.paused:
            return State.PAUSED
        if self.needs_text:
            return State.WAITING_FOR_TEXT
        return State.PREFILL if self.prefill_left else State.DECODE


class Machine:
    def __init__(self, costs, batch=32, error=0.25):
        self.prefill, self.decode = (Cost(*cost) for cost in costs)
        self.scheduler = Scheduler(batch, 5, *(Cost(*cost) for cost in costs))
        self.now, self.batches, self.frames = 0.0, [], defaultdict(list)
        self.all, self._error, self._draw = [], error, random.Random(0)

    def arrive(self, at, *, listener, frames=40, prompt=32, speed=1, buffered_seconds=0, steps=5):
        self.all.append(Simulated(at, listener, frames, prompt, speed, buffered_seconds, steps))
        return self.all[-1]

    def run(self):
        """Like a worker, it has slots for one batch of batch work."""
        arrivals, running = sorted(self.all, key=lambda each: each.arrived), []
        while arrivals or not all(each.needs_text for each in running):
            for each in list(itertools.takewhile(lambda each: each.arrived <= self.now, arrivals)):
                if each.job.listener or sum(not other.job.listener for other in running) < self.scheduler.batch:
                    each.served_at = self.now
                    arrivals.remove(each)
                    running.append(each)
            plan = self.scheduler.plan(running, self.now)
            if plan is None:
                assert all(each.needs_text for each in running), "it idles while there is work"
                self.now = arrivals[0].arrived
            elif isinstance(plan, Prefill):
                self.run_prefill(plan)
            else:
                self.run_decode(plan.sequences)
                running = [each for each in running if len(self.frames[each]) < each.wanted]

    def _spend(self, truth, estimate, size, slowdown=1, expected_slowdown=1):
        seconds = slowdown * truth.seconds(size) * self._draw.uniform(1 - self._error, 1 + self._error)
        estimate.observe(size, seconds / expected_slowdown)
        self.now += seconds

    def run_prefill(self, plan):
        left = min(plan.tokens, sum(each.prefill_left for each in plan.sequences))
        self._spend(self.prefill, self.scheduler.prefill, left)
        for each in plan.sequences:
            if taken := min(left, each.prefill_left):
                each.prefill_left, each.served_at, left = each.prefill_left - taken, self.now, left - taken

    def run_decode(self, sequences):
        slowdown = 0.75 + max(each.job.steps for each in sequences) / 20  # The head is a quarter of a usual frame.
        self._spend(self.decode, self.scheduler.decode, len(sequences), slowdown, self.scheduler.slowdown(sequences))
        self.batches.append(len(sequences))
        for each in sequences:
            each.served_at = self.now
            note_audio(each, FRAME_SECONDS, self.now)
            self.frames[each].append(self.now)

    def first_audio(self, sequence):
        return self.frames[sequence][0] - sequence.arrived

    def underruns(self, sequence):
        start = self.frames[sequence][0] + CLIENT_BUFFER
        return sum(time > start + n * FRAME_SECONDS for n, time in enumerate(self.frames[sequence]))


@pytest.mark.parametrize(("costs", "listener"), [(FAST, False), (SLOW, False), (SLOW, True)])
def test_whole_files_run_in_full_batches_and_so_do_listeners_who_cannot_be_held(costs, listener):
    machine = Machine(costs, batch=8)
    for _ in range(8):
        machine.arrive(0, listener=listener)
    machine.run()
    assert len(machine.batches) <= 43


def first_audios(costs, files, prompt=32, frames=20, seed=0):
    """Of listeners beside files that come faster than they can be made. None of them may underrun."""
    machine, draw = Machine(costs), random.Random(seed)
    books = [machine.arrive(index / 3, listener=False, frames=frames, prompt=prompt) for index in range(files)]
    times = itertools.accumulate(draw.expovariate(0.5) for _ in range(40))
    listeners = [machine.arrive(at, listener=True) for at in (0, *times)]
    machine.run()
    assert sum(map(machine.underruns, listeners)) == 0
    last = machine.frames[listeners[-1]][-1]
    assert sum(time < last for book in books for time in machine.frames[book]) >= last * bool(files)
    return sorted(map(machine.first_audio, listeners))


@pytest.mark.parametrize("costs", [FAST, NEARLY_FULL])
@pytest.mark.parametrize(("files", "prompt", "frames"), [(200, 32, 20), (32, 300, 400)])
@pytest.mark.parametrize("seed", range(3))
def test_beside_saturating_whole_files_listeners_start_soon_and_never_underrun(costs, files, prompt, frames, seed):
    assert first_audios(costs, files, prompt, frames, seed)[38] <= 2 * first_audios(costs, 0, seed=seed)[38]


def test_without_short_steps_after_a_listener_the_next_one_waits_behind_a_large_batch(monkeypatch):
    with_the_rule = first_audios(NEARLY_FULL, 32, 300, 400)[20]
    monkeypatch.setattr(scheduler, "LISTENER_MEMORY", 0)
    assert first_audios(NEARLY_FULL, 32, 300, 400)[20] > 1.3 * with_the_rule


@pytest.mark.parametrize("listener", [True, False])
@pytest.mark.parametrize("costs", [FAST, NEARLY_FULL, GPU])
def test_a_long_prompt_is_cut_to_fit_between_a_listeners_deadlines(costs, listener):
    machine = Machine(costs)
    playing = machine.arrive(0, listener=True, frames=1000)
    script = machine.arrive(0.1, listener=listener, prompt=8000, frames=1)
    machine.run()
    assert machine.underruns(playing) == 0
    assert machine.first_audio(script) < 1 + 4 * machine.prefill.seconds(8000)


def test_when_the_machine_is_too_slow_for_all_its_listeners_the_live_are_kept_and_the_rest_still_finish():
    machine = Machine(NEARLY_FULL)
    listeners = [machine.arrive(0, listener=True, frames=300, prompt=0) for _ in range(14)]
    for each in listeners[-4:]:
        each.job.live = True
    machine.run()
    assert [machine.underruns(each) for each in listeners[-4:]] == [0] * 4
    assert 7 <= sum(machine.underruns(each) > 0 for each in listeners) <= 9


def test_when_the_machine_is_too_slow_for_more_listeners_those_who_came_first_are_kept():
    machine = Machine(NEARLY_FULL)
    listeners = [machine.arrive(index / 2, listener=True, frames=300) for index in range(5)]
    for _ in range(8):
        machine.arrive(10, listener=True, frames=300, prompt=0, buffered_seconds=5)
    machine.run()
    assert [machine.underruns(each) for each in listeners] == [0] * 5


def test_after_a_listener_batch_work_decodes_few_frames_at_once():
    machine = Machine(FAST)
    file = machine.arrive(0, listener=False, prompt=0)
    assert machine.scheduler.plan([file], 0).most_pending > 6
    machine.scheduler.plan([machine.arrive(0, listener=True, prompt=0)], 0)
    assert machine.scheduler.plan([file], 1).most_pending == scheduler.LEAST_PENDING


@pytest.mark.parametrize("paused", [False, True])
def test_while_a_stream_that_gave_way_is_there_the_first_listener_in_a_long_time_starts_soon(paused):
    def first_audio(at, files):
        machine = Machine(NEARLY_FULL)
        stream = machine.arrive(0, listener=False, frames=30, buffered_seconds=30)
        stream.needs_text = stream.paused = paused or not files
        for _ in range(files):
            machine.arrive(0, listener=False, frames=30, prompt=0)
        listener = machine.arrive(at, listener=True, frames=1)
        machine.run()
        return machine.first_audio(listener)

    assert max(first_audio(at, files=31) for at in (2, 2.1, 2.2, 2.3)) <= 2 * first_audio(2, files=0)


def test_listeners_who_wait_for_text_leave_their_places_to_others():
    machine = Machine(NEARLY_FULL)
    for _ in range(10):
        machine.arrive(0, listener=True).needs_text = True
    for _ in range(32):
        machine.arrive(0, listener=False, frames=100)
    listener = machine.arrive(5, listener=True, frames=100)
    machine.run()
    assert machine.underruns(listener) == 0


@pytest.mark.parametrize("listener", [False, True])
def test_a_caller_who_asks_for_fifty_steps_makes_nobody_else_underrun(listener):
    machine = Machine(NEARLY_FULL)
    listeners = [machine.arrive(index / 2, listener=True, frames=300) for index in range(5)]
    greedy = machine.arrive(5, listener=listener, frames=100, steps=50)
    machine.run()
    assert [machine.underruns(each) for each in listeners] == [0] * 5
    assert machine.frames[greedy][10] < 25


def first_file_frame_beside_a_stream_of_newcomers():
    """Each leaves before its buffer could cover a pass of prefill."""
    machine = Machine(((0.4, 0.001), NEARLY_FULL[1]))
    for index in range(200):
        machine.arrive(index / 5, listener=True, frames=6, prompt=0)
    book = machine.arrive(1, listener=False, frames=1)
    machine.run()
    return machine.first_audio(book)


def test_without_patience_listeners_who_never_gain_a_buffer_starve_whole_files(monkeypatch):
    assert first_file_frame_beside_a_stream_of_newcomers() < 15
    monkeypatch.setattr(scheduler, "PATIENCE", 10**6)
    assert first_file_frame_beside_a_stream_of_newcomers() > 38


def test_whole_files_finish_though_listeners_overload_the_worker():
    machine = Machine(FAST, batch=30)
    listeners = [machine.arrive(0, listener=True, frames=1500) for _ in range(40)]
    book = machine.arrive(1, listener=False, frames=10, prompt=1000)
    machine.run()
    assert machine.frames[book][-1] < min(machine.frames[each][-1] for each in listeners)


def test_on_a_slow_machine_a_sentence_is_not_kept_waiting_for_a_long_script():
    machine = Machine(SLOW)
    for _ in range(30):
        machine.arrive(0, listener=False, frames=300)
    machine.arrive(30, listener=False, prompt=8000, frames=1)
    sentence = machine.arrive(40, listener=True, frames=1)
    machine.run()
    assert machine.first_audio(sentence) < 6 * machine.decode.seconds(32)


def test_where_somebody_has_always_just_begun_files_and_new_voices_still_get_the_time_that_is_left():
    machine = Machine(GPU, batch=256)
    listeners = [machine.arrive(index / 20, listener=True) for index in range(400)]
    new_voice = machine.arrive(5, listener=True, prompt=800)
    book = machine.arrive(5, listener=False, prompt=2000, frames=100)
    machine.run()
    assert sum(map(machine.underruns, listeners)) == 0
    assert machine.first_audio(new_voice) < 1
    assert machine.frames[book][-1] < 15


def test_without_a_shortest_step_one_listener_halves_a_gpus_throughput(monkeypatch):
    def seconds_for_files():
        machine = Machine(GRAPHED, batch=256)
        listener = machine.arrive(0, listener=True)
        for _ in range(256):
            machine.arrive(0, listener=False)
        machine.run()
        assert machine.underruns(listener) == 0
        return machine.now

    with_the_rule = seconds_for_files()
    monkeypatch.setattr(scheduler, "UNNOTICED_STEP", 0)
    assert seconds_for_files() > 1.5 * with_the_rule


def test_a_listener_who_plays_faster_than_any_frame_is_made_holds_nobody_up():
    machine = Machine(NEARLY_FULL)
    machine.arrive(0, listener=True, frames=1000, speed=4)
    listener = machine.arrive(5, listener=True, prompt=128)
    machine.run()
    assert machine.first_audio(listener) < 0.5


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sampled_from([FAST, NEARLY_FULL, GPU, SLOW, ((3, 0.1), (0.1, 0.01))]),
    st.integers(1, 6),
    st.lists(st.tuples(st.floats(0, 5), st.booleans(), st.integers(1, 20), st.integers(0, 400))),
)
def test_everything_finishes_in_batches_of_the_allowed_size(costs, batch, arrivals):
    machine = Machine(costs, batch, error=0.9)
    for at, listener, frames, prompt in arrivals:
        machine.arrive(at, listener=listener, frames=frames, prompt=prompt)
    machine.run()
    assert [len(machine.frames[each]) for each in machine.all] == [each.wanted for each in machine.all]
    assert max(machine.batches, default=0) <= batch


def test_a_cost_recovers_from_a_start_up_on_a_busy_machine():
    cost = Cost(fixed=20, each=0.01)
    for size in itertools.islice(itertools.cycle([1, 8, 32]), 150):
        cost.observe(size, 0.1 + 0.05 * size)
    assert [cost.seconds(1), cost.seconds(32)] == pytest.approx([0.15, 1.7], rel=0.1)
