"""What adapters add to a frame: a worker with none, beside one whose rows take several in turn.

python -m tools.bench_lora [--rows 8] [--adapters 4] [--rank 16] [--heads] [--device cuda]

Both workers are in memory at once, and take turns, so that a machine's changing speed affects them alike.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from workerpool.engine.runtime.host import tune_environment

tune_environment(sharers=1)

# ruff: noqa: E402
import torch
from safetensors.torch import save_file

from workerpool.engine.check.timing import PROMPT
from workerpool.engine.families.family import Family
from workerpool.engine.runtime.device import mean_seconds
from workerpool.engine.runtime.load import load_vibevoice
from workerpool.engine.runtime.made_up import live, make_audio
from workerpool.messages import Start
from workerpool.model.config import LanguageConfig
from workerpool.model.lora.adapter import products
from workerpool.settings import Settings


def write_adapter(folder: Path, config: LanguageConfig, rank: int, with_head: bool) -> None:
    """On all seven projections of every layer."""
    tensors = {}
    for product in (product for index in range(config.layers) for product in products(config, index)):
        for layer, outputs in product.outputs.items():
            tensors[f"{layer}.lora_A.weight"] = torch.randn(rank, product.inputs) / product.inputs**0.5
            tensors[f"{layer}.lora_B.weight"] = 1e-3 * torch.randn(outputs, rank)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    if with_head:  # One changed tensor is enough for a head of its own.
        weight = torch.randn(config.hidden, config.hidden) / config.hidden**0.5
        torch.save({"cond_proj.weight": weight.bfloat16()}, folder / "diffusion_head_full.bin")


def load(args: argparse.Namespace, lora: dict[str, Path]) -> Family:
    torch.compiler.set_stance("default")  # A worker forbids compiling once it is warm.
    flags = {"quantize": args.quantize, "no_compile": args.no_compile, "batch_per_worker": args.rows}
    start = Start(Settings.checked(model=args.model, lora=lora, **flags), "direct", args.device, sharers=1)
    engine = load_vibevoice(start, lambda *_: None)
    print(f"{len(lora)} adapters: {engine.ready.mode} on {engine.ready.device}", flush=True)
    return engine.family


def frame_seconds(family: Family, adapters: list[int]) -> float:
    """With these adapters' numbers, one for each row."""
    with live(family, [PROMPT] * len(adapters), family.capabilities.steps) as sequences:
        for sequence, adapter in zip(sequences, adapters, strict=True):
            sequence.adapter = adapter
        return mean_seconds(lambda: make_audio(family, sequences, 1), family.cache.kv.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="random")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quantize", default="none")
    parser.add_argument("--no_compile", action="store_true")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--heads", action="store_true", help="give each adapter a whole diffusion head too")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    torch.manual_seed(0)
    base = load(args, {})
    with tempfile.TemporaryDirectory() as scratch:
        folders = {f"adapter{number}": Path(scratch, str(number)) for number in range(args.adapters)}
        for folder in folders.values():
            write_adapter(folder, base.model.config.language, args.rank, args.heads)
        tuned = load(args, folders)
    cases = {
        "no adapters loaded": (base, [0] * args.rows),
        "loaded, and not in the batch": (tuned, [0] * args.rows),
        "one adapter on every row": (tuned, [1] * args.rows),
        f"{args.adapters} adapters in the batch": (tuned, [1 + row % args.adapters for row in range(args.rows)]),
    }
    rounds = [[frame_seconds(*case) for case in cases.values()] for _ in range(args.rounds)]
    print(f"A frame of {args.rows} rows, rank {args.rank}{', whole heads' * args.heads}; median of {args.rounds}:")
    for index, name in enumerate(cases):
        seconds = statistics.median(each[index] for each in rounds)
        added = statistics.median(each[index] / each[0] - 1 for each in rounds)
        print(f"{name:30} {1000 * seconds:8.1f} ms  {added:+.1%}")


if __name__ == "__main__":
    main()
