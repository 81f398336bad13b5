import random

from workerpool.messages import Cancel, Job, Voice
from workerpool.wire import REMEMBERED_VOICES, CommandCodec, decode_command


def job(*numbers):
    voices = [Voice(f"name {number}", f"digest {number}", b"samples %d" % number, 1) for number in numbers]
    return Job(id=0, turns=[], voices=voices, seed=0, cfg_scale=1.0, steps=1, max_frames=1, required_frames=1)


def carried(packet):
    return [bool(voice.data) for voice in decode_command(packet).voices]


def test_samples_travel_again_only_once_they_are_the_least_recently_used():
    front = CommandCodec()
    assert carried(front.encode(job(0, 1, 0))) == [True, True, False]
    for number in range(2, REMEMBERED_VOICES + 1):
        assert carried(front.encode(job(number))) == [True]
    assert carried(front.encode(job(0, 1))) == [False, True]


def test_both_ends_forget_in_step_over_the_two_links_to_a_ray_worker():
    front, actor_in, actor_out, worker = (CommandCodec() for _ in range(4))
    draw, sent = random.Random(0), []
    for _ in range(1000):
        command = job(*draw.choices(range(2 * REMEMBERED_VOICES), k=draw.choice([1, 2, 4, REMEMBERED_VOICES + 1])))
        sent += carried(packet := front.encode(command))
        assert worker.decode(actor_out.encode(actor_in.decode(packet))) == command
        assert actor_in.decode(front.encode(Cancel(0))) == Cancel(0)
    assert 0.4 < sum(sent) / len(sent) < 0.6  # Half of the voices fit.
