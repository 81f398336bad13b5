from hypothesis import given, settings
from hypothesis import strategies as st

from workerpool.keys.allowance import Allowance


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def test_a_minutes_worth_comes_back_evenly_and_does_not_pile_up():
    allowance = Allowance(600, clock := Clock())
    clock.now = 3600
    assert allowance.seconds_until(600) == 0
    allowance.take(600)
    assert allowance.seconds_until(100) == 10
    clock.now += 10
    assert (allowance.seconds_until(100), allowance.seconds_until(110)) == (0, 1)


def test_a_piece_over_the_limit_waits_for_a_full_bucket_and_leaves_a_debt():
    allowance = Allowance(60, Clock())
    assert allowance.seconds_until(180) == 0
    allowance.take(180)
    assert (allowance.seconds_until(1), allowance.seconds_until(180), allowance.seconds_until(0)) == (121, 180, 0)


def test_a_new_limit_keeps_what_was_used_under_the_old_one():
    allowance = Allowance(None, Clock())
    allowance.take(10**6)
    allowance.set_limit(60)
    assert allowance.seconds_until(60) == 0
    allowance.take(60)
    allowance.set_limit(120)
    assert (allowance.seconds_until(60), allowance.seconds_until(62)) == (0, 1)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 90), st.integers(1, 100))))
def test_no_pattern_of_use_beats_the_rate(steps):
    allowance, taken = Allowance(100, clock := Clock()), 0
    for pause, characters in steps:
        clock.now += pause
        clock.now += allowance.seconds_until(characters)
        allowance.take(characters)
        taken += characters
        assert taken <= 100 + clock.now * 100 / 60 + 1e-6
