"""DPM-Solver++(2M) for v-prediction, reduced to five numbers a step.

    clean = alpha * x - sigma * velocity
    x     = keep * x + now * clean + before * (the last step's clean)

Past a row's last step `keep` is 1 and the rest 0, so rows with different step counts share a batch.
"""

import math

import numpy as np
import torch
from torch import Tensor

from workerpool.settings import MAX_STEPS

TRAINING_STEPS = 1000


def schedules() -> tuple[Tensor, Tensor]:
    """For each step count and step: the timestep [counts, steps], and the coefficients [counts, steps, 5]."""
    curve = np.cos((np.arange(TRAINING_STEPS + 1) / TRAINING_STEPS + 0.008) / 1.008 * np.pi / 2) ** 2
    betas = torch.from_numpy(np.minimum(1 - curve[1:] / curve[:-1], 0.999)).float()
    signal = torch.cumprod(1 - betas, 0).tolist()
    timesteps = torch.zeros(MAX_STEPS + 1, MAX_STEPS, dtype=torch.long)
    coefficients = torch.tensor([0.0, 0, 1, 0, 0]).repeat(MAX_STEPS + 1, MAX_STEPS, 1)
    for count in range(1, MAX_STEPS + 1):
        times = np.linspace(0, TRAINING_STEPS - 1, count + 1).round().astype(int)[:0:-1].tolist()
        timesteps[count, :count] = torch.tensor(times)
        coefficients[count, :count] = torch.tensor(_coefficients([signal[time] for time in times]))
    return timesteps, coefficients


def _coefficients(signal: list[float]) -> list[list[float]]:
    alpha, sigma = [math.sqrt(s) for s in signal], [math.sqrt(1 - s) for s in signal]
    log_snr = [math.log(a / s) for a, s in zip(alpha, sigma, strict=True)]
    rows = []
    for i in range(len(signal) - 1):
        h = log_snr[i + 1] - log_snr[i]
        pull = -alpha[i + 1] * math.expm1(-h)
        slope = h / (2 * (log_snr[i] - log_snr[i - 1])) if i else 0.0  # The first step is first order.
        rows.append([alpha[i], sigma[i], sigma[i + 1] / sigma[i], pull * (1 + slope), -pull * slope])
    return [*rows, [alpha[-1], sigma[-1], 0, 1, 0]]  # The last returns the clean latent.
