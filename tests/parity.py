"""The parity cases, the other two layouts of their checkpoint, and the score."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import soundfile

from tests.support import FIXTURES

CHECKPOINT = FIXTURES / "parity" / "checkpoint"
FOLDER = FIXTURES / "parity" / "cases"
VOICES = FOLDER / "voices"
REALTIME_CHECKPOINT = FIXTURES / "realtime" / "checkpoint"
REALTIME_VOICES = FIXTURES / "realtime" / "cases" / "voices"


def cases_in(folder):
    cases = json.loads((folder / "cases.json").read_text(encoding="utf-8"))
    return [case | {"audio": str(folder / case["audio"])} for case in cases]


CASES, REALTIME_CASES = cases_in(FOLDER), cases_in(REALTIME_VOICES.parent)


def options(case):
    voices = [Path(voice).stem for voice in case["voices"]]
    settings = {"seed": case["seed"], "cfg_scale": case["cfg_scale"], "ddpm_steps": case["steps"]}
    return {"text": case["script"], "voice": voices, "normalize": False, **settings}


def snr(wanted, got):
    """In dB; missing or extra samples count as error."""
    size = max(len(wanted), len(got))
    wanted, got = (np.pad(np.asarray(x, np.float64), (0, size - len(x))) for x in (wanted, got))
    return 10 * np.log10(np.sum(wanted**2) / max(np.sum((wanted - got) ** 2), 1e-30))


def score(case, audio: bytes):
    """Of a WAV file or of bare PCM, against upstream's audio."""
    wanted, _ = soundfile.read(case["audio"], dtype="int16")
    wav = audio.startswith(b"RIFF")
    return snr(wanted, soundfile.read(io.BytesIO(audio), dtype="int16")[0] if wav else np.frombuffer(audio, "<i2"))


def rewritten(folder, change, checkpoint=CHECKPOINT):
    """A copy of the checkpoint after `change(config, tensors)`, which returns both."""
    from safetensors.torch import load_file, save_file

    tensors = {name: t for shard in checkpoint.glob("*.safetensors") for name, t in load_file(shard).items()}
    config, tensors = change(json.loads((checkpoint / "config.json").read_text()), tensors)
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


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


def in_bfloat16(config, tensors):
    """The weights are exact in bfloat16, so only the rounding of the timestep changes."""
    config["torch_dtype"] = config["decoder_config"]["torch_dtype"] = "bfloat16"
    return config, {name: tensor.bfloat16() for name, tensor in tensors.items()}
