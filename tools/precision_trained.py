"""How each kind of product fares on trained weights, whose outlying activations random ones lack.

    python -m tools.precision_trained [--model Qwen/Qwen2.5-1.5B]

It runs a text through a language model of transformers, and compares the last hidden states with float32's.
It needs `pip install --group bench`.
"""

import argparse
import copy
import itertools

import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer

from workerpool.loadtest.texts import standard_texts
from workerpool.model import kernels
from workerpool.model.formats import KernelFormat
from workerpool.model.kernels.matrix import Panels


def with_panels(model: nn.Module, panels: Panels) -> nn.Module:
    model, format = copy.deepcopy(model), KernelFormat(kernels.best(), panels)
    for name, linear in list(model.named_modules()):
        if isinstance(linear, nn.Linear):
            bias = torch.zeros(linear.out_features) if linear.bias is None else linear.bias
            model.set_submodule(name, format.linear(format.pack(linear.weight), bias, linear.in_features))
    return model


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    ids = AutoTokenizer.from_pretrained(name)(" ".join(itertools.islice(standard_texts(), 8)), return_tensors="pt")
    exact, peaks = AutoModel.from_pretrained(name, dtype=torch.float32), []

    def note_peak(module: nn.Module, inputs: tuple[torch.Tensor]) -> None:
        if isinstance(module, nn.Linear):
            peaks.append((inputs[0].abs().amax(-1) / inputs[0].abs().median(-1).values).max().item())

    with nn.modules.module.register_module_forward_pre_hook(note_peak):
        wanted = exact(**ids).last_hidden_state[0]
    print(f"{len(wanted)} tokens. The largest input of a product is {max(peaks):,.0f} times its row's median.")
    print(f"{'dB against float32, by token':34}{'worst':>8}{'mean':>8}")
    for kind, model in (
        ("transformers, bfloat16", AutoModel.from_pretrained(name, dtype=torch.bfloat16)),
        ("16-bit fixed point", with_panels(exact, Panels.INT16)),
        ("int8 weights", with_panels(exact, Panels.INT8)),
        ("w8a8", with_panels(exact, Panels.ROTATED_INT8)),
    ):
        scores = 20 * (wanted.norm(dim=1) / (model(**ids).last_hidden_state[0] - wanted).norm(dim=1)).log10()
        print(f"{kind:34}{scores.min():8.1f}{scores.mean():8.1f}")


if __name__ == "__main__":
    main()
