"""The parity cases, their checkpoints, and the measure of a difference."""

import json
import shutil
from pathlib import Path

import numpy as np

from tools.checkpoints import FIXTURES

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


def rewritten(folder, change, checkpoint=CHECKPOINT):
    """A copy of the checkpoint after `change(config, tensors)`, which returns both."""
    from safetensors.torch import load_file, save_file

    tensors = {name: t for shard in checkpoint.glob("*.safetensors") for name, t in load_file(shard).items()}
    config, tensors = change(json.loads((checkpoint / "config.json").read_text()), tensors)
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def in_bfloat16(config, tensors):
    """The weights are exact in bfloat16, so only the rounding of the timestep changes."""
    config["torch_dtype"] = config["decoder_config"]["torch_dtype"] = "bfloat16"
    return config, {name: tensor.bfloat16() for name, tensor in tensors.items()}
