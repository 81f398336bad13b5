"""The diffusion head: from noise and the two branches' hidden states to one frame's latent."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from workerpool.model.config import Config
from workerpool.model.layers import Norm, rms_norm, swiglu
from workerpool.model.solver import TRAINING_STEPS, schedules
from workerpool.model.weights import Weights

NAME = "prediction_head"
FREQUENCIES = 128
STEPS_PER_PRODUCT = 10  # How many steps' conditioning is held at once.


class SolverStep(nn.Module):
    def __init__(self, weights: Weights, config: Config) -> None:
        super().__init__()
        hidden, latent, head = config.language.hidden, config.acoustic.latent, config.head
        names = [f"{NAME}.layers.{index}" for index in range(head.layers)]
        self.hidden, self.eps = hidden, head.eps
        self.first = weights.linear(f"{NAME}.noisy_images_proj", hidden, latent)
        self.norms = nn.ModuleList(Norm(weights, f"{name}.norm", hidden, head.eps) for name in names)
        self.ffns = nn.ModuleList(swiglu(weights, f"{name}.ffn", hidden, head.ffn) for name in names)
        self.last = weights.linear(f"{NAME}.final_layer.linear", latent, hidden)

    def forward(
        self, x: Tensor, previous: Tensor, modulation: Tensor, coefficients: Tensor, cfg_scale: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """x, the last clean estimate, noise: [rows, latent]. modulation: [rows, 2, (3 layers + 2) * hidden]."""
        parts = modulation.split(self.hidden, -1)
        y = self.first(x)[:, None]
        for index, (norm, ffn) in enumerate(zip(self.norms, self.ffns, strict=True)):
            shift, scale, gate = parts[3 * index : 3 * index + 3]
            y = y + gate * ffn(norm(y) * (1 + scale) + shift)
        shift, scale = parts[-2:]
        positive, negative = self.last(rms_norm(y, self.eps) * (1 + scale) + shift).unbind(1)
        alpha, sigma, keep, now, before, spread = coefficients.split(1, -1)
        clean = alpha * x - sigma * (negative + cfg_scale[:, None] * (positive - negative))
        return keep * x + now * clean + before * previous + spread * noise, clean


class DiffusionHead(nn.Module):
    def __init__(self, weights: Weights, config: Config) -> None:
        super().__init__()
        hidden, device = config.language.hidden, weights.placement.device
        self.condition = weights.linear(f"{NAME}.cond_proj", hidden, hidden)
        outputs = {f"{NAME}.layers.{index}.adaLN_modulation.1": 3 * hidden for index in range(config.head.layers)}
        self.modulate = weights.fused(outputs | {f"{NAME}.final_layer.adaLN_modulation.1": 2 * hidden}, hidden)
        self.step = SolverStep(weights, config)
        self.time_embeddings = _embed_timesteps(weights, config)  # [TRAINING_STEPS, hidden]
        self.timesteps, self.coefficients = (table.to(device) for table in schedules())

    def forward(self, noise: Tensor, hidden: Tensor, cfg_scale: Tensor, schedules: Tensor) -> Tensor:
        """noise [rows, 1 + most steps, latent] is the start and then each step's; hidden [rows, 2, hidden]; cfg_scale
        and the schedules' numbers [rows]."""
        most_steps, (x, step_noise) = noise.shape[1] - 1, split_noise(noise)
        condition, (timesteps, coefficients) = self.condition(hidden), self.schedule(schedules, most_steps)
        clean = torch.zeros_like(x)
        for first in range(0, most_steps, STEPS_PER_PRODUCT):
            times = self.time_embeddings[timesteps[first : first + STEPS_PER_PRODUCT]]
            # The conditioning does not depend on x, so its weights are read once for all these steps.
            modulations = self.modulate(functional.silu(condition + times[:, :, None]))
            for index, modulation in enumerate(modulations, first):
                x, clean = self.step(x, clean, modulation, coefficients[index], cfg_scale, step_noise[index])
        return x

    def schedule(self, numbers: Tensor, most_steps: int) -> tuple[Tensor, Tensor]:
        """Each row's timesteps [most_steps, rows] and the solver's coefficients [most_steps, rows, 6]."""
        timesteps, coefficients = (table[numbers].transpose(0, 1) for table in (self.timesteps, self.coefficients))
        return timesteps[:most_steps].contiguous(), coefficients[:most_steps].clone(
            memory_format=torch.contiguous_format
        )


def split_noise(noise: Tensor) -> tuple[Tensor, Tensor]:
    """Copies of the start [rows, latent] and of each step's [steps, rows, latent]."""
    start, steps = noise[:, 0], noise[:, 1:].transpose(0, 1)
    return start.clone(memory_format=torch.contiguous_format), steps.clone(memory_format=torch.contiguous_format)


def _embed_timesteps(weights: Weights, config: Config) -> Tensor:
    hidden = config.language.hidden
    # Upstream rounds the timestep to the model's type, in training too: in bfloat16, 999 is 1000.
    times = torch.arange(TRAINING_STEPS).to(config.dtype).float()
    angles = times[:, None] * torch.exp(-math.log(10_000) * torch.arange(FREQUENCIES) / FREQUENCIES)
    x = torch.cat([angles.cos(), angles.sin()], -1).to(weights.placement.device)
    x = functional.linear(x, weights.floats(f"{NAME}.t_embedder.mlp.0.weight", hidden, 2 * FREQUENCIES))
    return functional.linear(functional.silu(x), weights.floats(f"{NAME}.t_embedder.mlp.2.weight", hidden, hidden))
