"""Upstream's own generate(), held to our three conventions. tools/upstream.py runs it in upstream's environment."""

import json
import sys
import wave
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from vibevoice.modular.modeling_vibevoice_inference import VibeVoiceForConditionalGenerationInference
from vibevoice.modular.modular_vibevoice_text_tokenizer import VibeVoiceTextTokenizerFast
from vibevoice.modular.modular_vibevoice_tokenizer import VibeVoiceTokenizerEncoderOutput
from vibevoice.processor.vibevoice_processor import VibeVoiceProcessor
from vibevoice.processor.vibevoice_tokenizer_processor import VibeVoiceTokenizerProcessor


def load(name, dtype, device):
    transformers.logging.set_verbosity_error()
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
    config = json.loads((folder / "config.json").read_text())
    if "decoder_config" not in config:
        sys.exit("Upstream reads only Microsoft's layout. Give it the original of this checkpoint.")
    model, report = VibeVoiceForConditionalGenerationInference.from_pretrained(
        folder, torch_dtype=getattr(torch, dtype), attn_implementation="sdpa", output_loading_info=True
    )
    assert not any(report.values()), report
    if config.get("torch_dtype") == "bfloat16":  # It was trained on rounded timesteps, whatever type it runs in.
        embedder = model.model.prediction_head.t_embedder
        embedder.register_forward_pre_hook(lambda _, times: times[0].bfloat16().to(times[0].dtype))
    tokenizer = folder if (folder / "tokenizer.json").exists() else "Qwen/Qwen2.5-1.5B"
    processor = VibeVoiceProcessor(VibeVoiceTextTokenizerFast.from_pretrained(tokenizer), VibeVoiceTokenizerProcessor())
    return model.to(device).eval(), processor


@contextmanager
def conventions(codec, seed, lengths):
    """Mean voice latents, each voice encoded alone at its own length, and one seeded draw of noise a frame."""
    generator, randn, encode = torch.Generator("cpu").manual_seed(seed), torch.randn, codec.encode

    def frame_noise(*shape):
        assert shape == (2, 64), shape  # One row a guidance branch; only the first is used.
        return randn(64, generator=generator).repeat(2, 1)

    def each_alone(padded):
        means = [encode(row[None, :, :length]).mean[0] for row, length in zip(padded, lengths, strict=True)]
        return VibeVoiceTokenizerEncoderOutput(mean=torch.nn.utils.rnn.pad_sequence(means, batch_first=True))

    with (
        mock.patch.object(torch, "randn", frame_noise),
        mock.patch.object(VibeVoiceTokenizerEncoderOutput, "sample", lambda self, **_: (self.mean, None)),
        mock.patch.object(codec, "encode", each_alone),
    ):
        yield


def read_voice(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def speak(model, processor, case, folder, steps):
    script = case["script"] if case["script"].startswith("Speaker 1:") else f"Speaker 1: {case['script']}"
    voices = [read_voice(Path(folder, voice)) for voice in case["voices"]]
    inputs = processor(text=[script], voice_samples=[voices], return_tensors="pt").to(model.device)
    model.set_ddpm_inference_steps(case["steps"])
    with conventions(model.acoustic_tokenizer, case["seed"], list(map(len, voices))):
        output = model.generate(
            **inputs,
            tokenizer=processor.tokenizer,
            cfg_scale=case["cfg_scale"],
            max_new_tokens=steps,
            generation_config={"do_sample": False},
            show_progress_bar=False,
        )
    return output.speech_outputs[0].flatten().float().cpu().numpy()


if __name__ == "__main__":
    task = json.load(sys.stdin)
    torch.backends.cudnn.allow_tf32 = False
    peer = load(task["model"], task["dtype"], task["device"])
    np.savez(sys.argv[1], **{case["name"]: speak(*peer, case, task["folder"], task["steps"]) for case in task["cases"]})
