"""What the models say of themselves, and voice prompts to give them."""

import io
from collections import OrderedDict
from types import SimpleNamespace

import torch
from msgspec.structs import replace

from tests.support import FIXTURES, REALTIME_VOICES
from workerpool.messages import Capabilities, PromptShape

CLONING = Capabilities(context=8192, speakers=4, voices="recordings", steps=10, cfg_scale=1.3)
PIPER = replace(CLONING, voices="bundled")
REALTIME = replace(CLONING, speakers=1, voices="prompts", prompt_shape=PromptShape(1, 2, 2, 16, 128))
FOREIGN_PROMPT = FIXTURES / "realtime" / "cases" / "voices" / "wren.pt"  # Made for another model than REALTIME.


def prompt(hz) -> bytes:
    return (REALTIME_VOICES / f"hz{hz}.pt").read_bytes()


def load_with_torch(file, dtype=torch.bfloat16) -> dict:
    """A released voice as plain dicts."""
    stand_ins = [
        (lambda *_: OrderedDict(), "transformers.modeling_outputs.BaseModelOutputWithPast"),
        (SimpleNamespace, "transformers.cache_utils.DynamicCache"),
    ]
    with torch.serialization.safe_globals(stand_ins):
        parts = torch.load(file, map_location="cpu", weights_only=True)
    return {
        name: {
            "last_hidden_state": part["last_hidden_state"].to(dtype),
            "past_key_values": {
                field: [layer.to(dtype) for layer in getattr(part["past_key_values"], field)]
                for field in ("key_cache", "value_cache")
            },
        }
        for name, part in parts.items()
    }


def saved(value, **options) -> bytes:
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()
