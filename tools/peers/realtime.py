"""Upstream's own generate() for the Realtime model, timed for tools/bench.py or heard for tools/parity.py.

tools/upstream.py runs it in upstream's environment, with a checkout of upstream's repository first on the path.
"""

import contextlib
import json
import resource
import sys
import time
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from transformers.modeling_outputs import BaseModelOutputWithPast
from vibevoice import VibeVoiceStreamingForConditionalGenerationInference, VibeVoiceStreamingProcessor
from vibevoice.modular.modular_vibevoice_text_tokenizer import VibeVoiceTextTokenizerFast


class Done(Exception):
    """Leaves generate(), which has no exact limit on frames."""


class Streamer:
    """Takes each frame as upstream decodes it, up to the model's end or `limit` frames."""

    def __init__(self, limit):
        self.limit, self.frames, self.times = limit, [], []

    def put(self, frame, _rows):
        self.frames.append(frame.flatten().float().cpu())
        self.times.append(time.perf_counter())
        if len(self.frames) == self.limit:
            raise Done

    def end(self, _rows=None):
        raise Done


def load(name, dtype, device):
    transformers.logging.set_verbosity_error()
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
    model, report = VibeVoiceStreamingForConditionalGenerationInference.from_pretrained(
        folder, torch_dtype=getattr(torch, dtype), attn_implementation="sdpa", output_loading_info=True
    )
    # The release withholds the encoder.
    report["missing_keys"] = [key for key in report["missing_keys"] if ".acoustic_tokenizer.encoder." not in key]
    assert not any(report.values()), report
    if json.loads((folder / "config.json").read_text()).get("torch_dtype") == "bfloat16":
        embedder = model.model.prediction_head.t_embedder  # It was trained on rounded timesteps.
        embedder.register_forward_pre_hook(lambda _, times: times[0].bfloat16().to(times[0].dtype))
    tokenizer = folder if (folder / "tokenizer.json").exists() else "Qwen/Qwen2.5-0.5B"
    return model.to(device).eval(), VibeVoiceStreamingProcessor(VibeVoiceTextTokenizerFast.from_pretrained(tokenizer))


def read_voice(path):
    """The classes that the file names are read as plain containers, so that it can run no code."""
    containers = [
        (lambda *_: OrderedDict(), "transformers.modeling_outputs.BaseModelOutputWithPast"),
        (SimpleNamespace, "transformers.cache_utils.DynamicCache"),
    ]
    with torch.serialization.safe_globals(containers):
        return torch.load(path, map_location="cpu", weights_only=True)


def generate(model, processor, text, voice, steps, cfg_scale, frames):
    prompt = {}  # A new one for each request, since generate() extends its caches.
    for name, part in voice.items():
        saved, cache = part["past_key_values"], transformers.DynamicCache()
        for layer, pair in enumerate(zip(saved.key_cache, saved.value_cache, strict=True)):
            cache.update(*(tensor.to(model.device, model.dtype) for tensor in pair), layer)
        prompt[name] = BaseModelOutputWithPast(part["last_hidden_state"].to(model.device, model.dtype), cache)
    inputs = processor.process_input_with_cached_prompt(text, prompt, return_tensors="pt").to(model.device)
    model.set_ddpm_inference_steps(steps)
    streamer = Streamer(frames)
    with contextlib.suppress(Done):
        model.generate(
            **inputs,
            all_prefilled_outputs=prompt,
            tokenizer=processor.tokenizer,
            cfg_scale=cfg_scale,
            audio_streamer=streamer,
            generation_config={"do_sample": False},
            show_progress_bar=False,
        )
    return streamer


def speak(model, processor, case, folder, frames):
    """A parity case, with one seeded draw of noise a frame. Upstream draws a row for each branch and uses the first."""
    generator, randn = torch.Generator("cpu").manual_seed(case["seed"]), torch.randn
    voice = read_voice(Path(folder, case["voices"][0]))
    with mock.patch.object(torch, "randn", lambda rows, size: randn(size, generator=generator).repeat(rows, 1)):
        streamer = generate(model, processor, case["script"], voice, case["steps"], case["cfg_scale"], frames)
    return torch.cat(streamer.frames).numpy()


def time_batches(model, processor, task):
    """Upstream serves one request at a time, so each request of a batch waits for those before it."""
    # The classifier still runs, but cannot end a request before its frames are made.
    model.tts_eos_classifier.register_forward_hook(lambda _module, _inputs, logit: -logit.abs())
    settings = read_voice(task["voice"]), task["steps"], task["cfg_scale"]
    generate(model, processor, task["batches"][0][0], *settings, frames=8)  # Pages the weights in.
    results = []
    for texts in task["batches"]:
        began = time.perf_counter()
        times = np.array([generate(model, processor, text, *settings, task["frames"]).times for text in texts]) - began
        assert times.shape == (len(texts), task["frames"])
        results.append({"wall": times[-1, -1], "first": np.median(times[:, 0]), "frame": np.diff(times).mean()})
    return {"batches": results, "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def main():
    task, output = json.load(sys.stdin), Path(sys.argv[1])
    peer = load(task["model"], task["dtype"], task["device"])
    if "cases" in task:
        torch.backends.cudnn.allow_tf32 = False
        np.savez(output, **{case["name"]: speak(*peer, case, task["folder"], task["steps"]) for case in task["cases"]})
    else:
        output.write_text(json.dumps(time_batches(*peer, task)))


if __name__ == "__main__":
    main()
