"""The stochastic solver, beside diffusers' own on the same noise."""

import pytest
import torch
from diffusers import DPMSolverMultistepScheduler

from tests import parity
from tests.lora.saved import decibels, in_one_batch
from tools import parity_cases
from tools.rig import Rig

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:diffusers")

FAMILIES = {
    "longform": (parity_cases.CHECKPOINT, parity_cases.VOICES, parity_cases.CASES),
    "realtime": (parity_cases.REALTIME_CHECKPOINT, parity_cases.REALTIME_VOICES, parity_cases.REALTIME_CASES),
}
each_family = pytest.mark.parametrize(("model", "voices", "cases"), FAMILIES.values(), ids=FAMILIES)
VELOCITY = torch.tensor([[0.0, -1, 0, 1, 0, 0]])  # Coefficients with which a step gives the guided velocity.


def solved_by_diffusers(rig, seed, steps):
    """A `forward` for one request, which draws all its noise itself."""
    head, generator, states = rig.family.model.head, torch.Generator().manual_seed(seed), {}
    scheduler = DPMSolverMultistepScheduler(
        beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction", algorithm_type="sde-dpmsolver++"
    )

    def forward(noise, hidden, cfg_scale, schedules):
        [sequence] = rig.engine.sequences.values()  # A step that gives a control token uses up no noise.
        generator.set_state(states.setdefault(sequence.frames, generator.get_state()))
        scheduler.set_timesteps(steps)
        x = torch.randn(1, noise.shape[-1], generator=generator)
        for time in scheduler.timesteps:
            modulation = head.modulate(torch.nn.functional.silu(head.condition(hidden) + head.time_embeddings[time]))
            velocity, _ = head.step(x, x, modulation, VELOCITY, cfg_scale, x)
            x = scheduler.step(velocity, time, x, generator=generator).prev_sample
        return x

    return forward


@each_family
@pytest.mark.parametrize("no_compile", [False, True])
def test_beside_the_default_in_a_batch_it_gives_the_audio_of_diffusers(model, voices, cases, no_compile):
    rig, default = Rig(model, voices, no_compile=no_compile), parity_cases.options(cases[1])
    requests = [default | {"ddpm_steps": n, "seed": n, "max_frames": 4} for n in (1, 2, 5, 10, 23)]
    *got, usual = in_one_batch(rig, [*(each | {"solver": "sde"} for each in requests), default])
    assert parity.score(cases[1], usual) >= 60
    assert decibels(rig.say(**requests[3]), got[3]) < 10

    head, scores = rig.family.model.head, []
    for request, audio in zip(requests, got, strict=True):
        head.forward = solved_by_diffusers(rig, request["seed"], request["ddpm_steps"])
        scores.append(decibels(rig.say(**request), audio))
    print(scores)
    assert min(scores) >= 60
