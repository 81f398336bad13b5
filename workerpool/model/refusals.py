"""Checkpoints that we cannot serve, told from their file list and config, before their weights are fetched."""

from typing import Any

from workerpool.errors import SetupError
from workerpool.model.lora.layout import roots_in

_ORIGINAL = "Serve the original weights, such as microsoft/VibeVoice-1.5B; --quantize int8 makes them smaller"


def check_files(model: str, files: list[str]) -> None:
    """Says what a folder holds in place of a config and weights in safetensors."""
    at_top = [file for file in files if "/" not in file and not file.startswith(("adapter_", "diffusion_head"))]
    if "config.json" in at_top and any(file.endswith(".safetensors") for file in at_top):
        return
    if roots_in(files):
        raise _is_an_adapter(model)
    if any(file.lower().endswith(".gguf") for file in files):
        raise SetupError(f"--model {model} is in GGUF, which is for other programs. {_ORIGINAL}")
    if any(file.startswith("pytorch_model") for file in files):
        raise SetupError(f"--model {model} has its weights as pickles, which could run code. Save them as safetensors")


def check_config(model: str, files: list[str], config: dict[str, Any]) -> None:
    if config.get("model_type") == "qwen2" and roots_in(
        files
    ):  # The trainer saves a language model with no LoRA whole.
        raise _is_an_adapter(model)
    kind = f"{config.get('model_type')} {config.get('architectures')}".lower()
    if "vibevoice" in kind and "asr" in kind:
        raise SetupError(
            f"--model {model} is VibeVoice-ASR, which turns speech into text. "
            "To make speech, serve microsoft/VibeVoice-1.5B or microsoft/VibeVoice-Realtime-0.5B"
        )
    for section in config, config.get("decoder_config"), config.get("text_config"):
        if isinstance(section, dict) and (found := section.get("quantization_config") or section.get("quantization")):
            method = found.get("quant_method") if isinstance(found, dict) else None
            raise SetupError(f"--model {model} is already quantised{f', by {method}' * bool(method)}. {_ORIGINAL}")


def check_no_adapter(model: str, files: list[str], named: list[str]) -> None:
    """`named` are the roots, within the model's folder, of the adapters that --lora names."""
    for root in roots_in(files):
        if root not in named:
            where = f"its {root} folder" if root else "its folder"
            raise SetupError(
                f"--model {model} has a LoRA adapter in {where}, which would have no effect. Pass it with "
                f"--lora NAME={model}, or remove it if it is merged already (from a local copy, for a hub name)"
            )


def _is_an_adapter(model: str) -> SetupError:
    return SetupError(
        f"--model {model} is a LoRA adapter. Pass it with --lora NAME={model}, "
        "and give --model the checkpoint that it was trained on"
    )
