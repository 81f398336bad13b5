"""Who is held and who gives way, with the dispatcher and the scheduler on a simulated machine."""

import pytest

from tests.engine.test_scheduler import FAST, GRAPHED, NEARLY_FULL
from tests.pool.simulation import Simulation
from workerpool.errors import AtCapacity
from workerpool.pool import places

JUST_ONE = (0.05, 0.006), (0.057, 0.050)  # The 1.5B with w8a8 on two cores.


def first_audios(simulation, start, **options):
    callers = [simulation.call(start + 3.07 * index, seconds=2, **options) for index in range(12)]
    simulation.run(until=callers)
    assert [caller.stalls for caller in callers] == [0] * 12
    return sorted(caller.first_audio for caller in callers)


@pytest.mark.parametrize("priority", [None, "live"])
@pytest.mark.parametrize("bulk", ["downloads", "unread", "batch and downloads", "batch and unread"])
def test_with_every_slot_taken_a_new_listener_starts_within_twice_its_unloaded_time(bulk, priority):
    alone = first_audios(Simulation(FAST, batch=2), 0)
    simulation = Simulation(FAST, batch=2)
    for index in range(4):
        simulation.call(0, seconds=3000, reads="downloads" in bulk)
        if "batch" in bulk:
            simulation.call(index, seconds=3000, priority="batch")
    simulation.run(until=[simulation.call(40, seconds=1, priority="live")])
    assert len(simulation.worker.jobs) >= 4
    assert first_audios(simulation, 1, priority=priority)[-1] <= 2 * alone[-1]


@pytest.mark.parametrize("costs", [FAST, NEARLY_FULL])
def test_a_stream_that_gave_way_does_not_stutter_because_of_those_who_came_later(costs):
    simulation = Simulation(costs)
    first = simulation.call(0, seconds=60)
    for index in range(24):
        simulation.call(6 + index / 4, seconds=60)
    simulation.run(until=[first])
    assert first.stalls == 0


@pytest.mark.parametrize("costs", [FAST, NEARLY_FULL, JUST_ONE])
@pytest.mark.parametrize("apart", [0, 0.2])
def test_at_twice_its_capacity_a_worker_refuses_the_live_that_it_cannot_hold_and_the_rest_never_stall(costs, apart):
    simulation = Simulation(costs)
    capacity = int(simulation.worker.pace.rows_in(places.MOST_LOAD * 2 / 15))
    callers = [simulation.call(apart * index, priority="live") for index in range(2 * capacity)]
    simulation.run()
    admitted = [caller for caller in callers if not caller.refusal]
    assert {type(caller.refusal) for caller in callers} == {type(None), AtCapacity}
    assert 0.8 * capacity <= len(admitted) <= capacity + 1
    assert [caller.stalls for caller in admitted] == [0] * len(admitted)


@pytest.mark.parametrize(("costs", "held"), [(FAST, 14), (NEARLY_FULL, 6), (JUST_ONE, 1)])
def test_with_no_priority_the_first_are_held_and_the_rest_finish_as_batch_work(costs, held):
    simulation = Simulation(costs)
    callers = [simulation.call(index / 10) for index in range(2 * held + 4)]
    simulation.run()
    assert [caller.stalls for caller in callers[:held]] == [0] * held
    assert {round(sum(seconds for _, seconds in caller.chunks)) for caller in callers} == {30}
    assert callers[-1].stalls


@pytest.mark.parametrize("priority", [None, "live"])
def test_a_reply_of_many_sentences_keeps_its_place_while_others_press_for_one(priority):
    simulation = Simulation(NEARLY_FULL)
    replies = [simulation.call(index / 10, seconds=4, sentences=10, priority=priority) for index in range(4)]
    for index in range(60):
        simulation.call(1 + index / 2, seconds=10, priority=priority)
    simulation.run(until=replies)
    assert [(reply.refusal, len(reply.requests), reply.stalls) for reply in replies] == [(None, 10, 0)] * 4


@pytest.mark.parametrize("count", [8, 32])
def test_without_the_crowd_rule_holding_one_stream_costs_the_rest_much_of_the_throughput(count, monkeypatch):
    def seconds(**options):
        simulation = Simulation(JUST_ONE)
        for _ in range(count):
            simulation.call(0, seconds=5.4, **options)
        return simulation.run()

    as_batch = seconds(priority="batch")
    assert seconds() < 1.05 * as_batch
    monkeypatch.setattr(places, "CROWD", 1000)
    assert seconds() > 1.2 * as_batch


@pytest.mark.parametrize(("at", "priority"), [(0, None), (2, "live")], ids=["already playing", "live"])
def test_a_crowd_takes_no_place_from_one_who_is_listening_or_asked_for_live(at, priority):
    simulation = Simulation(JUST_ONE)
    listener = simulation.call(at, priority=priority)
    for _ in range(8):
        simulation.call(1, seconds=5)
    simulation.run()
    assert (listener.refusal, listener.stalls) == (None, 0)


def test_a_gpu_holds_more_streams_than_it_has_slots_since_those_far_ahead_give_theirs_up():
    simulation = Simulation(GRAPHED, batch=4)
    callers = [simulation.call(index / 20, seconds=20) for index in range(40)]
    simulation.run()
    assert [caller.stalls for caller in callers] == [0] * 40
    assert max(caller.first_audio for caller in callers) < 1
