"""Places, slots and the queue: who gets them and who gives way."""

import pytest

from tests.http.stage import Stage, ask, problem
from tests.pool.puppets import ONE_SPEAKER, Puppets
from workerpool import QueueFull
from workerpool.errors import AtCapacity
from workerpool.messages import Hold, Measure, Pace, Pause, Refused, Stats, Turn
from workerpool.pool import Listener
from workerpool.pool.request import Standing
from workerpool.text.script import Passage

HOLDS_TWO = Pace(fixed=0.03, each=0.04, per_step=0.03, steps=10)
HOLDS_NONE = Pace(fixed=0.2, each=0.04)
LIVE = {"stream": True, "priority": "live"}


def has_slot(request):
    return any(not job.paused for job in request.jobs.running)


def read_all(request):
    while request.take():
        pass


@pytest.mark.parametrize(
    ("options", "listener"),
    [
        ({}, False),
        ({"stream": True}, True),
        ({"stream": True, "priority": "batch"}, False),
        ({"priority": "live"}, True),
    ],
)
def test_priority_overrides_how_the_audio_is_sent(options, listener):
    pool = Puppets()
    assert pool.job(pool.submit(**options)).listener == listener


def test_a_stream_far_ahead_gives_up_its_place_and_slot_and_takes_them_back_as_its_buffer_runs_low():
    pool = Puppets(batch_per_worker=1)

    def far_ahead(seconds):
        pool.begin(stream := pool.submit(stream=True), seconds)
        read_all(stream)
        pool.wait(0)
        return stream

    [worker], nearest, furthest = pool.workers, far_ahead(10), far_ahead(20)
    assert worker.link[-1] == Hold(pool.job(furthest).id, False, 20)
    later = far_ahead(25)
    assert [has_slot(each) for each in (nearest, furthest, later)] == [True, False, True]
    newcomer = pool.submit(stream=True)
    assert worker.link[-2:] == [Pause(pool.job(later).id, True), pool.job(newcomer)]
    nearest.cancel()
    assert has_slot(furthest)
    pool.begin(newcomer, 29)
    read_all(newcomer)
    pool.wait(0)
    pool.wait(23)
    job = pool.job(later).id
    assert Hold(job, True, 2) in worker.link
    assert worker.link[-2:] == [Pause(pool.job(newcomer).id, True), Pause(job, False)]


@pytest.mark.parametrize(
    ("newcomers", "held"),
    [
        ([{}, {}], [True, True, False]),
        ([{}, LIVE], [True, False, True]),
        ([LIVE, LIVE], [False, True, True]),
        ([{}, {"owner": "another"}], [True, False, True]),
    ],
    ids=["the newest", "not a live one", "never a live one", "not another key's only one"],
)
def test_a_stream_that_gave_way_takes_a_newcomers_place_just_before_it_would_stutter(newcomers, held):
    pool = Puppets(pace=HOLDS_TWO)
    pool.begin(first := pool.submit(stream=True), seconds=10)
    read_all(first)
    pool.wait(1)
    streams = [first, *(pool.submit(**{"stream": True} | options) for options in newcomers)]
    pool.wait(7)
    assert [each.standing is Standing.HELD for each in streams] == [False, True, True]
    pool.wait(1)
    assert [each.standing is Standing.HELD for each in streams] == held


@pytest.mark.parametrize("priority", [None, "batch"])
def test_a_paused_stream_leaves_its_slot_to_a_file_and_waits_for_it_afterwards(priority):
    pool = Puppets(batch_per_worker=1)
    streams = [pool.submit(stream=True, priority=priority) for _ in range(1 if priority else 2)]
    file = pool.submit()
    pool.begin(streams[0], seconds=30)
    read_all(streams[0])
    assert (has_slot(file), has_slot(streams[0])) == (True, False)
    pool.finish(file)
    assert has_slot(streams[0])


def test_a_live_stream_keeps_its_place_however_far_ahead_it_is():
    pool = Puppets(pace=HOLDS_TWO)
    for _ in range(2):
        pool.begin(pool.submit(**LIVE), seconds=40)
    pool.wait(1)
    with pytest.raises(AtCapacity, match="beside the 2 now held"):
        pool.submit(**LIVE)


def test_streams_that_nobody_reads_are_bounded():
    pool = Puppets(batch_per_worker=1, max_queue=3)
    for _ in range(5):
        pool.begin(pool.submit(stream=True), seconds=30)
    with pytest.raises(QueueFull):
        pool.submit(stream=True)
    assert has_slot(pool.submit(stream=True, owner="another"))


def test_listeners_fill_every_worker_and_the_first_that_waits_gets_the_next_place():
    pool = Puppets(pace=HOLDS_TWO, workers=2)
    streams = [pool.submit(stream=True) for _ in range(6)]
    assert [pool.job(each).listener for each in streams] == [True] * 4 + [False] * 2
    with pytest.raises(AtCapacity):
        pool.submit(**LIVE)
    next(each for each in streams if pool.holder(each) is pool.holder(streams[4])).cancel()
    assert pool.holder(streams[4]).link[-1] == Hold(pool.job(streams[4]).id, True, 0)


@pytest.mark.parametrize("options", [{"speed": 2}, {"ddpm_steps": 50}, {"n": 3, "response": "json"}], ids=str)
def test_a_refusal_counts_speed_steps_and_takes_and_holds_nothing(options):
    pool = Puppets(pace=HOLDS_TWO)
    with pytest.raises(AtCapacity):
        pool.submit_takes(priority="live", **options)
    assert (pool.workers[0].jobs, pool.workers[0].places, pool.dispatcher.requests) == ({}, 0, {})


def test_places_follow_the_measured_speed_and_a_slow_spell_is_forgotten_when_idle():
    pool = Puppets(pace=HOLDS_TWO)
    first = pool.submit(**LIVE)
    pool.say(pool.workers[0], Stats(pace=HOLDS_NONE))
    with pytest.raises(AtCapacity):
        pool.submit(**LIVE)
    first.cancel()
    assert pool.job(pool.submit(**LIVE)).listener


def test_a_refusal_makes_an_idle_worker_time_itself_again_but_not_every_time():
    pool = Puppets(pace=HOLDS_NONE)
    for seconds, measured in (0, 1), (1, 1), (30, 2):
        pool.wait(seconds)
        with pytest.raises(AtCapacity):
            pool.submit(**LIVE)
        assert pool.workers[0].link == [Measure()] * measured
    pool.say(pool.workers[0], Stats(pace=HOLDS_TWO))
    assert pool.job(pool.submit(**LIVE)).listener


def test_a_worker_may_refuse_only_the_first_job_of_a_live_reply():
    pool, reply = Puppets(), Listener()
    first, second = (pool.submit("One. [pause 1s] Two.", listener=reply, **LIVE) for _ in range(2))
    assert [pool.job(each).refusable for each in (first, second, pool.submit(stream=True))] == [True, False, False]
    pool.begin(first)
    pool.finish(first)
    assert not pool.job(first).refusable


def test_a_live_request_that_its_worker_refuses_gets_a_429_and_frees_its_place():
    pool = Puppets()
    request = pool.submit(**LIVE)
    pool.say(worker := pool.workers[0], Refused(pool.job(request).id))
    assert (type(request.error), worker.places, worker.jobs) == (AtCapacity, 0, {})


def test_a_live_request_reloads_an_unloaded_model():
    pool = Puppets(pace=HOLDS_TWO, idle_unload=1)
    pool.wait(2)
    request = pool.submit(**LIVE)
    pool.wait(1)
    assert pool.job(request).listener


def test_a_listener_whose_worker_dies_gets_a_place_on_another():
    pool = Puppets(pace=HOLDS_TWO, workers=2)
    request = pool.submit(**LIVE)
    pool.lose(pool.workers[0])
    assert (pool.holder(request).id, pool.job(request).listener, pool.workers[0].places) == (1, True, 0)


def test_a_place_that_was_promised_on_a_worker_moves_to_the_one_that_comes_back_first():
    pool = Puppets(pace=HOLDS_TWO, workers=2)
    for worker in pool.workers:
        pool.lose(worker)
    request = pool.submit(**LIVE)
    pool.wait(1, warm=False)
    pool.say(other := pool.workers[1 - request.place], pool.ready)
    pool.wait(0, warm=False)
    assert (pool.holder(request), pool.job(request).listener) == (other, True)


def test_a_reply_takes_one_place_and_is_never_refused_halfway():
    pool, reply = Puppets(pace=HOLDS_TWO, batch_per_worker=2, max_queue=1), Listener()
    first, second = (pool.submit(listener=reply, **LIVE) for _ in range(2))
    pool.submit(**LIVE)
    assert (pool.job(first).listener, pool.job(second).listener) == (True, False)
    pool.begin(first, seconds=4)
    pool.finish(first)
    assert pool.workers[0].link[-1] == Hold(pool.job(second).id, True, 4)
    pool.begin(second, seconds=3)
    pool.finish(second)
    pool.wait(2)
    with pytest.raises(QueueFull):
        for _ in range(9):
            assert pool.submit(stream=True).standing is Standing.WAITING
    third = pool.job(pool.submit(listener=reply, **LIVE))
    assert (third.listener, third.buffered_seconds) == (True, 5)


@pytest.mark.parametrize(("priority", "closes", "seconds"), [("live", True, 0), ("live", False, 62), (None, False, 7)])
def test_a_reply_gives_up_its_place_when_it_is_closed_or_has_long_been_silent(priority, closes, seconds):
    pool, reply = Puppets(), Listener()
    pool.begin(sentence := pool.submit(listener=reply, stream=True, priority=priority))
    pool.finish(sentence)
    pool.wait(max(0, seconds - 2))
    assert pool.workers[0].places == 1
    if closes:
        reply.close()
    pool.wait(2 if seconds else 0)
    assert pool.workers[0].places == 0


def test_a_stream_that_waits_for_text_gives_up_its_place_until_text_comes():
    pool = Puppets(ONE_SPEAKER)
    request = pool.submit(stream=True, final=False)
    pool.wait(6)
    assert pool.workers[0].places == 0
    request.append([Passage([Turn(0, "More.")])], request.prepared.voices, continues=True, final=False)
    assert pool.workers[0].link[-1] == Hold(pool.job(request).id, True, 0)


def test_listeners_who_keep_coming_leave_a_file_its_turn():
    pool = Puppets(batch_per_worker=1)
    streams, file, _ = [pool.submit(stream=True) for _ in range(2)], pool.submit(), pool.submit(stream=True)
    pool.finish(streams[0])
    assert has_slot(file)


@pytest.mark.parametrize("batch", [1, 4])
def test_owners_share_the_slots_whoever_came_first(batch):
    pool = Puppets(batch_per_worker=batch)
    for owner in "a" * 20 + "b" * 10 + "c" * 10:
        pool.submit(owner=owner)
    for _ in range(batch + 12):
        pool.finish(next(iter(pool.workers[0].jobs.values()))[0])
    later = [request.owner for request in pool.ended[batch:]]
    assert all(3 <= later.count(owner) <= 5 for owner in "abc")


def test_a_free_place_goes_to_the_owner_with_fewest():
    pool = Puppets(pace=HOLDS_TWO)
    streams = [pool.submit(stream=True, owner=owner) for owner in "aaab"]
    streams[0].cancel()
    assert [each.standing for each in streams[2:]] == [Standing.WAITING, Standing.HELD]


def test_an_owner_who_fills_the_queue_leaves_the_others_their_share():
    def accepted(owner):
        with pytest.raises(QueueFull):
            for _ in range(99):
                pool.submit(owner=owner)
        return sum(request.owner == owner for request in pool.dispatcher.queue.waiting)

    pool = Puppets(batch_per_worker=4, max_queue=12)
    assert [accepted(owner) for owner in "abca"] == [12, 6, 4, 12]


def test_over_http_the_refusal_is_a_429_with_retry_after():
    with Stage(batch_per_worker=1) as stage:
        callers = [ask(stage, text="Hi.", **LIVE) for _ in range(2)]
        assert [stage.job().live for _ in callers] == [True, True]
        error = problem(stage.tts("Hi.", **LIVE), 429)
    assert (error["code"], error["param"]) == ("at_capacity", "priority")
