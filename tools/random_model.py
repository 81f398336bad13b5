"""Write the weights of `--model random` or `random-realtime` as a folder that the peers can load too.

python -m tools.random_model FOLDER [--small | --realtime]
"""

import argparse
import json
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tools.checkpoints import FIXTURES
from workerpool.model.checkpoint import saved_name
from workerpool.model.config import Config
from workerpool.model.formats import TorchFormat
from workerpool.model.longform import LongForm
from workerpool.model.placement import Placement
from workerpool.model.random import CONTROL_IDS, RandomCheckpoint
from workerpool.model.realtime import Realtime
from workerpool.model.tokenizer import Control
from workerpool.model.weights import Weights

# Qwen2.5's, in the order of their ids.
SPECIALS = (
    *("endoftext", "im_start", "im_end", "object_ref_start", "object_ref_end", "box_start", "box_end"),
    *("quad_start", "quad_end", "vision_start", "vision_end", "vision_pad", "image_pad", "video_pad"),
)


class Recording(RandomCheckpoint):
    """Keeps every tensor that the model asks for."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.tensors: dict[str, torch.Tensor] = {}

    def take(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        tensor = self.tensors[saved_name(name, transformers_layout=False)] = super().take(name, shape).clone()
        return tensor.to("meta")


def scale_down(config: dict) -> None:
    """About a fifteenth of the work, in the same proportions, so that two cores are faster than real time."""
    config["decoder_config"] |= {"hidden_size": 512, "intermediate_size": 3072, "num_hidden_layers": 14}
    config["decoder_config"] |= {"num_attention_heads": 4, "num_key_value_heads": 1, "max_window_layers": 14}
    config["diffusion_head_config"] |= {"hidden_size": 512, "head_layers": 2}
    config["acoustic_tokenizer_config"] |= {"encoder_n_filters": 8, "decoder_n_filters": 8}
    config["semantic_tokenizer_config"] |= {"encoder_n_filters": 8}


def write_tokenizer(folder: Path) -> None:
    """GPT-2's byte-level BPE, padded so that the special tokens get Qwen2.5's ids."""
    gpt2 = json.loads(Path(hf_hub_download("openai-community/gpt2", "tokenizer.json")).read_bytes())["model"]
    vocabulary = {token: index for token, index in gpt2["vocab"].items() if token != "<|endoftext|>"}
    vocabulary |= {f"<filler{index}>": index for index in range(len(vocabulary), CONTROL_IDS[Control.END])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [tuple(merge.split(" ")) for merge in gpt2["merges"]]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in SPECIALS])
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer.model.save(str(folder))
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"bos_token": None}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--small", action="store_true", help=scale_down.__doc__)
    size.add_argument("--realtime", action="store_true", help="the 0.5B, in place of the 1.5B")
    args = parser.parse_args()
    manifest = "realtime/manifests/0.5b" if args.realtime else "parity/manifests/1.5b-original"
    config = json.loads((FIXTURES / f"{manifest}-config.json").read_text())
    if args.small:
        scale_down(config)
    args.folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(args.folder)
    checkpoint = Recording(Config.parse(config))
    format = TorchFormat(torch.bfloat16, torch.bfloat16)
    weights = Weights(checkpoint, Placement(torch.device("meta"), torch.bfloat16, format, format))
    if args.realtime:
        Realtime(weights)
        language = checkpoint.config.language
        weights.take("tts_language_model.embed_tokens.weight", language.vocabulary, language.hidden)  # Never used.
    else:
        LongForm(weights, list(CONTROL_IDS.values()))
    save_file(checkpoint.tensors, args.folder / "model.safetensors", metadata={"format": "pt"})
    (args.folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    main()
