"""DPM-Solver++(2M) for v-prediction, and its stochastic form, reduced to six numbers a step.

    clean = alpha * x - sigma * velocity
    x     = keep * x + now * clean + before * (the last step's clean) + spread * (fresh noise)

Past a row's last step `keep` is 1 and the rest 0, so rows with different solvers and step counts share a batch.
"""

import itertools
import math

import numpy as np
import torch
from torch import Tensor

from workerpool.settings import MAX_STEPS, Solver

TRAINING_STEPS = 1000
SOLVERS: tuple[Solver, ...] = "ode", "sde"


def schedule_number(steps: int, solver: Solver) -> int:
    """Its place in `schedules`. For the default solver that is its number of steps."""
    return steps + MAX_STEPS * SOLVERS.index(solver)


def schedules() -> tuple[Tensor, Tensor]:
    """For each schedule and step: the timestep [schedules, steps], and the coefficients [schedules, steps, 6]."""
    curve = np.cos((np.arange(TRAINING_STEPS + 1) / TRAINING_STEPS + 0.008) / 1.008 * np.pi / 2) ** 2
    betas = torch.from_numpy(np.minimum(1 - curve[1:] / curve[:-1], 0.999)).float()
    signal = torch.cumprod(1 - betas, 0).tolist()
    timesteps = torch.zeros(len(SOLVERS) * MAX_STEPS + 1, MAX_STEPS, dtype=torch.long)
    coefficients = torch.tensor([0.0, 0, 1, 0, 0, 0]).repeat(len(timesteps), MAX_STEPS, 1)
    for solver, count in itertools.product(SOLVERS, range(1, MAX_STEPS + 1)):
        number = schedule_number(count, solver)
        times = np.linspace(0, TRAINING_STEPS - 1, count + 1).round().astype(int)[:0:-1].tolist()
        timesteps[number, :count] = torch.tensor(times)
        coefficients[number, :count] = torch.tensor(_coefficients([signal[time] for time in times], solver))
    return timesteps, coefficients


def _coefficients(signal: list[float], solver: Solver) -> list[list[float]]:
    alpha, sigma = [math.sqrt(s) for s in signal], [math.sqrt(1 - s) for s in signal]
    log_snr = [math.log(a / s) for a, s in zip(alpha, sigma, strict=True)]
    rows = []
    for i in range(len(signal) - 1):
        h = log_snr[i + 1] - log_snr[i]
        keep, pull, spread = sigma[i + 1] / sigma[i], -alpha[i + 1] * math.expm1(-h), 0.0
        if solver == "sde":
            renewed = -math.expm1(-2 * h)  # The share of the noise's variance that is drawn afresh.
            keep, pull, spread = keep * math.exp(-h), alpha[i + 1] * renewed, sigma[i + 1] * math.sqrt(renewed)
        slope = h / (2 * (log_snr[i] - log_snr[i - 1])) if i else 0.0  # The first step is first order.
        rows.append([alpha[i], sigma[i], keep, pull * (1 + slope), -pull * slope, spread])
    return [*rows, [alpha[-1], sigma[-1], 0, 1, 0, 0]]  # The last returns the clean latent.
