"""The score against a parity case's stored audio, and the other two layouts of its checkpoint."""

import io
import json

import numpy as np
import soundfile

from tools.checkpoints import FIXTURES
from tools.parity_cases import snr


def score(case, audio: bytes):
    """Of a WAV file or of bare PCM, against upstream's audio."""
    wanted, _ = soundfile.read(case["audio"], dtype="int16")
    wav = audio.startswith(b"RIFF")
    return snr(wanted, soundfile.read(io.BytesIO(audio), dtype="int16")[0] if wav else np.frombuffer(audio, "<i2"))


def untied(config, tensors):
    """As the 7B is. The end and frame rows are never inputs, so swapping them hurts only a loader that ties."""
    name, end, frame = "model.language_model.embed_tokens.weight", 586, 589
    table = tensors[name].clone()
    table[[end, frame]] = table[[frame, end]]
    del config["decoder_config"]["tie_word_embeddings"]
    config["acostic_vae_dim"] = config.pop("acoustic_vae_dim")
    return config | {"tie_word_embeddings": False}, tensors | {name: table, "lm_head.weight": tensors[name]}


def transformers_layout(_, tensors):
    """The config and the names are those that transformers itself wrote for this checkpoint."""
    names = dict(line.split("\t") for line in (FIXTURES / "parity" / "hf-names.tsv").read_text().splitlines())
    config = json.loads((FIXTURES / "parity" / "hf-config.json").read_text())
    return config, {names[name]: tensor for name, tensor in tensors.items()}
