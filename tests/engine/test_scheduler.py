"""The scheduler on a fake clock, with steps that take exactly what their costs say."""

import itertools
import random
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workerpool.engine.costs import Cost, Costs
from workerpool.engine.scheduler import Read, Scheduler
from workerpool.engine.task import Task
from workerpool.units import FRAME_SECONDS

FAST = (0.015, 0.006), (0.005, 0.001)  # Seconds for speaking and for reading: fixed, and for each.
NEARLY_FULL = (0.046, 0.011), (0.017, 0.001)  # As measured on the benchmark's scaled-down model.
GPU = (0.006, 0.0001), (0.012, 0.00002)  # Frames are graphs, and reads are not.
SLOW = (0.130, 0.100), (0.070, 0.017)


class Machine:
    def __init__(self, costs, batch=32, places=10**6):
        speaking, reading = (Cost(*cost) for cost in costs)
        self.costs = Costs(speaking, reading, encoding=reading)
        self.scheduler = Scheduler(batch, places, self.costs)
        self.now, self.batches = 0.0, []
        self.frames, self.wanted, self.arrived = defaultdict(list), {}, {}
        self._arrivals = []

    def arrive(self, at, *, live, frames=40, unread=32, places=100, speed=1):
        task = Task(len(self.wanted), live, places, unread, served_at=at, speed=speed)
        self.wanted[task], self.arrived[task] = frames, at
        self._arrivals.append(task)
        return task

    def run(self, check=lambda: None):
        scheduler, arrivals = self.scheduler, sorted(self._arrivals, key=self.arrived.get)
        while arrivals or scheduler.admitted or scheduler.waiting:
            while arrivals and self.arrived[arrivals[0]] <= self.now:
                scheduler.add(arrivals.pop(0))
            scheduler.admit()
            check()
            plan = scheduler.plan(self.now)
            if plan is None:
                assert not scheduler.admitted, "it idles while there is work"
                self.now = self.arrived[arrivals[0]]
            elif isinstance(plan, Read):
                self._read(plan)
            else:
                self._speak(plan.tasks)

    def _read(self, plan):
        left = min(self.costs.reading.size(plan.seconds), sum(task.unread for task in plan.tasks))
        self.now += self.costs.reading.seconds(left)
        for task in plan.tasks:
            if taken := min(left, task.unread):
                task.unread, task.served_at, left = task.unread - taken, self.now, left - taken

    def _speak(self, tasks):
        self.now += self.costs.speaking.seconds(len(tasks))
        self.batches.append(len(tasks))
        for task in tasks:
            task.served_at = self.now
            self.scheduler.heard(task, FRAME_SECONDS, self.now)
            self.frames[task].append(self.now)
            if len(self.frames[task]) == self.wanted[task]:
                self.scheduler.remove(task)

    def first_audio(self, task):
        return self.frames[task][0] - self.arrived[task]

    def stalls(self, task):
        return sum(time > self.frames[task][0] + n * FRAME_SECONDS for n, time in enumerate(self.frames[task]))

    def longest_gap(self, task, before=float("inf")):
        return max(later - earlier for earlier, later in itertools.pairwise(self.frames[task]) if later < before)


@pytest.mark.parametrize("costs", [FAST, SLOW])
def test_whole_files_run_in_full_batches(costs):
    machine = Machine(costs, batch=8)
    for _ in range(8):
        machine.arrive(0, live=False)
    machine.run()
    assert len(machine.batches) <= 42


def test_live_streams_are_batched_on_a_machine_too_slow_for_any_of_them():
    machine = Machine(SLOW, batch=8)
    for _ in range(8):
        machine.arrive(0, live=True)
    machine.run()
    assert len(machine.batches) <= 43


@pytest.mark.parametrize("costs", [FAST, NEARLY_FULL])
@pytest.mark.parametrize(("files", "unread", "frames"), [(200, 32, 20), (32, 300, 400)])
@pytest.mark.parametrize("seed", range(3))
def test_beside_saturating_whole_files_streams_start_soon_and_never_stall(costs, files, unread, frames, seed):
    def first_audio_p95(files):
        machine, draw = Machine(costs), random.Random(seed)
        # Files come faster than they can be made, so that some are always waiting to be read.
        books = [machine.arrive(index / 3, live=False, frames=frames, unread=unread) for index in range(files)]
        times = itertools.accumulate(draw.expovariate(0.5) for _ in range(40))
        streams = [machine.arrive(at, live=True) for at in (0, *times)]
        machine.run()
        assert sum(map(machine.stalls, streams)) == 0
        last = machine.frames[streams[-1]][-1]
        assert sum(time < last for book in books for time in machine.frames[book]) >= last * bool(files)
        return sorted(map(machine.first_audio, streams))[38]

    assert first_audio_p95(files) <= 2 * first_audio_p95(files=0)


@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize("costs", [FAST, SLOW])
def test_a_long_prompt_at_most_doubles_a_running_streams_frames(costs, live):
    machine = Machine(costs)
    stream = machine.arrive(0, live=True, frames=5000)
    script = machine.arrive(2, live=live, unread=8000, frames=1)
    machine.run()
    assert machine.frames[script][0] < machine.frames[stream][-1]
    assert machine.longest_gap(stream, before=machine.frames[script][0]) <= 2 * machine.costs.speaking.seconds(1)


def test_whole_files_finish_though_streams_overload_the_worker():
    machine = Machine(FAST, batch=30)
    streams = [machine.arrive(0, live=True, frames=600) for _ in range(40)]
    book = machine.arrive(1, live=False, frames=10, unread=1000)
    machine.run()
    assert machine.frames[book][-1] < min(machine.frames[stream][-1] for stream in streams)


def test_short_requests_pass_one_that_waits_for_memory_but_cannot_starve_it():
    machine = Machine(FAST, places=1000)
    first = machine.arrive(0, live=False, places=600, frames=200)
    second = machine.arrive(0.1, live=False, places=850)
    shorts = [machine.arrive(0.2 + 0.3 * index, live=False, frames=30) for index in range(100)]
    machine.run()
    assert machine.frames[shorts[0]][-1] < machine.frames[first][-1] < machine.frames[second][0]
    assert machine.frames[second][0] < machine.frames[first][-1] + 2 < machine.arrived[shorts[-1]]


def test_a_live_stream_does_not_wait_for_books_that_fill_the_memory():
    machine = Machine(FAST, places=1000)
    books = [machine.arrive(at, live=False, places=875, frames=500) for at in (0, 0.1)]
    stream = machine.arrive(1, live=True)
    machine.run()
    assert machine.frames[stream][-1] < machine.frames[books[0]][-1]


def test_where_any_read_costs_more_than_a_frame_prompts_are_still_read_in_large_pieces():
    machine = Machine(GPU)
    machine.arrive(0, live=True, frames=3000)
    script = machine.arrive(1, live=False, unread=8000, frames=1)
    machine.run()
    assert machine.first_audio(script) < 2


def test_on_a_slow_machine_a_sentence_is_not_kept_waiting_for_a_long_script():
    machine = Machine(SLOW)
    for _ in range(30):
        machine.arrive(0, live=False, frames=300)
    machine.arrive(30, live=False, unread=8000, frames=1)
    stream = machine.arrive(40, live=True, frames=1)
    machine.run()
    assert machine.first_audio(stream) < 6 * machine.costs.speaking.seconds(32)


def test_where_somebody_has_always_just_begun_files_and_new_voices_still_get_the_time_that_is_left():
    machine = Machine(GPU, batch=256)
    streams = [machine.arrive(index / 20, live=True) for index in range(400)]
    new_voice = machine.arrive(5, live=True, unread=800)
    book = machine.arrive(5, live=False, unread=2000, frames=100)
    machine.run()
    assert sum(map(machine.stalls, streams)) == 0
    assert machine.first_audio(new_voice) < 1
    assert machine.frames[book][-1] < 15


def test_a_listener_who_plays_faster_than_any_frame_is_made_holds_nobody_up():
    machine = Machine(NEARLY_FULL)
    machine.arrive(0, live=True, frames=1000, speed=4)
    stream = machine.arrive(5, live=True, unread=128)
    machine.run()
    assert machine.first_audio(stream) < 0.5


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sampled_from([FAST, NEARLY_FULL, GPU, SLOW, ((0.1, 0.01), (3, 0.1))]),
    st.integers(1, 6),
    st.lists(st.tuples(st.floats(0, 5), st.booleans(), st.integers(1, 20), st.integers(0, 400), st.integers(1, 875))),
)
def test_everything_finishes_and_no_place_has_two_owners(costs, batch, arrivals):
    machine = Machine(costs, batch, places=1000)
    for at, live, frames, unread, places in arrivals:
        machine.arrive(at, live=live, frames=frames, unread=unread, places=places)

    def check():
        edges = [
            edge
            for task in sorted(machine.scheduler.admitted, key=lambda task: task.start)
            for edge in (task.start, task.start + task.places)
        ]
        assert [0, *edges, 1000] == sorted([0, *edges, 1000])

    machine.run(check)
    assert {task: len(times) for task, times in machine.frames.items()} == machine.wanted
    assert max(machine.batches, default=0) <= batch


def test_a_cost_recovers_from_a_start_up_on_a_busy_machine():
    cost = Cost(fixed=20, each=0.01)
    for size in itertools.islice(itertools.cycle([1, 8, 32]), 150):
        cost.observe(size, 0.1 + 0.05 * size)
    assert [cost.seconds(1), cost.seconds(32)] == pytest.approx([0.15, 1.7], rel=0.1)
