"""Times one peer on batches of the standard request. It reads a task on standard input, for tools/bench.py."""

import json
import sys
import time
import wave
from pathlib import Path

import numpy as np
import torch

VOICES_AT_ONCE = 4  # The peers encode a whole batch's voices in one go, which at 32 would not fit in 24 GiB.


def encode_in_parts(encoder):
    forward = encoder.forward

    def in_parts(x, **options):
        parts = [forward(part, **options) for part in x.split(VOICES_AT_ONCE)]
        if isinstance(parts[0], torch.Tensor):
            return torch.cat(parts)
        return type(parts[0])(latents=torch.cat([part.latents for part in parts]))

    encoder.forward = in_parts


def vibevoice(folder, dtype, device):
    from tools.peers.oracle import load

    model, processor = load(folder, dtype, device)
    model.set_ddpm_inference_steps(10)
    encode_in_parts(model.acoustic_tokenizer.encoder)

    def generate(texts, voice, frames):
        scripts, voices = [f"Speaker 1: {text}" for text in texts], [[voice]] * len(texts)
        inputs = processor(text=scripts, voice_samples=voices, padding=True, return_tensors="pt").to(device)
        options = {"generation_config": {"do_sample": False}, "show_progress_bar": False}
        output = model.generate(
            **inputs, max_new_tokens=frames, cfg_scale=1.3, tokenizer=processor.tokenizer, **options
        )
        return output.speech_outputs

    return generate, model.acoustic_tokenizer.decoder


def transformers(folder, dtype, device):
    import transformers
    from safetensors.torch import load_file

    from tools.checkpoints import FIXTURES
    from workerpool.model import prompt
    from workerpool.model.checkpoint import saved_name, shards
    from workerpool.model.tokenizer import Control, Tokenizer

    transformers.logging.set_verbosity_error()
    manifests = FIXTURES / "parity" / "manifests"
    config = transformers.VibeVoiceConfig.from_json_file(manifests / "1.5b-hf-config.json")
    tensors = {name: tensor for shard in shards(Path(folder)) for name, tensor in load_file(shard).items()}
    tensors = {saved_name(name.removeprefix("model."), transformers_layout=True): t for name, t in tensors.items()}
    model, report = transformers.VibeVoiceForConditionalGeneration.from_pretrained(
        None, config=config, state_dict=tensors, dtype=getattr(torch, dtype), output_loading_info=True
    )
    assert not any(report.values()), report
    model.to(device).eval()
    tokenizer = Tokenizer.load(Path(folder, "tokenizer.json"))
    encode_in_parts(model.model.audio_tower.encoder)

    def generate(texts, voice, frames):
        samples = torch.from_numpy(np.pad(voice, (0, -len(voice) % 3200))).to(device, model.dtype)
        prefix = prompt.prefix_ids(tokenizer, [len(samples) // 3200])
        closing = [*prompt.closing_ids(tokenizer), tokenizer.control_ids[Control.SPEECH_START]]
        prompts = [torch.tensor(prefix + prompt.turn_ids(tokenizer, 0, text) + closing) for text in texts]
        end = tokenizer.control_ids[Control.END]
        ids = torch.nn.utils.rnn.pad_sequence(prompts, True, end, padding_side="left").to(device)
        return model.generate(
            input_ids=ids,
            attention_mask=(ids != end).long(),
            input_values=samples.repeat(len(texts), 1, 1),
            padding_mask=torch.ones(len(texts), len(samples), dtype=torch.long, device=device),
            max_new_tokens=frames,
            guidance_scale=1.3,
            num_diffusion_steps=10,
            # It guides the control logits too, which would overturn the rigging that keeps these weights speaking.
            suppress_tokens=tokenizer.control_ids[: Control.FRAME],
        )

    return generate, model.model.audio_tower.decoder


def main():
    task = json.load(sys.stdin)
    load = {"vibevoice": vibevoice, "transformers": transformers}[task["peer"]]
    generate, decoder = load(task["model"], task["dtype"], task["device"])
    with wave.open(task["voice"]) as file:
        voice = np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768
    decoded = []

    def note_frame(*_):
        if task["device"] != "cpu":
            torch.accelerator.synchronize()
        decoded.append(time.perf_counter())

    decoder.register_forward_hook(note_frame)
    generate(task["batches"][0][:1], voice[:24_000], 2)  # Pages the weights in and builds the kernels.
    results = []
    for texts in task["batches"]:
        decoded.clear()
        began = time.perf_counter()
        audio = generate(texts, voice, task["frames"])
        assert [each.shape[-1] for each in audio] == [3200 * task["frames"]] * len(texts)
        results.append({"first": decoded[0] - began, "frame": float(np.median(np.diff(decoded)))})
    Path(sys.argv[1]).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
