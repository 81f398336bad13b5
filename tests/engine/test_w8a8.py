"""`--quantize w8a8`, and the converted weights that the cache keeps."""

import errno
import os
import time

import numpy as np
import pytest

from tests import parity
from tools import parity_cases
from tools.rig import Rig
from workerpool.errors import SetupError
from workerpool.model import kernels
from workerpool.model.formats import KernelFormat, KernelLinear
from workerpool.model.kernels.matrix import Panels

pytestmark = [pytest.mark.compiler, pytest.mark.skipif("AVX2" not in kernels.targets_here(), reason="needs x86")]


@pytest.fixture(autouse=True)
def weights_folder(tmp_path, monkeypatch):
    kernels.best()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("workerpool.model.weights.KEPT_FROM_BYTES", 1)  # The small checkpoint's tensors are small.
    return tmp_path / "cache" / "workerpool" / "weights"


def quantised_parts(rig):
    return {
        name.partition(".")[0]
        for name, module in rig.family.model.named_modules()
        if isinstance(module, KernelLinear) and module.format.panels == Panels.ROTATED_INT8
    }


def say(rig, case=parity_cases.CASES[1], **options):
    return rig.say(**parity_cases.options(case), **options)


@pytest.mark.parametrize(
    ("model", "voices", "cases", "parts"),
    [
        (
            parity_cases.CHECKPOINT,
            parity_cases.VOICES,
            parity_cases.CASES,
            {"language", "heads", "decoder", "semantic"},
        ),
        (
            parity_cases.REALTIME_CHECKPOINT,
            parity_cases.REALTIME_VOICES,
            parity_cases.REALTIME_CASES,
            {"lower", "upper", "head", "decoder"},
        ),
    ],
)
def test_every_part_is_quantised_and_a_first_frame_stays_near_float32(model, voices, cases, parts):
    exact, rig = Rig(model, voices), Rig(model, voices, quantize="w8a8")
    assert (rig.engine.ready.mode, quantised_parts(rig)) == ("compiled", parts)
    for case in cases:
        assert (
            22 < parity_cases.snr(*(np.frombuffer(say(each, case, max_frames=1), "<i2") for each in (exact, rig))) < 60
        )


def test_a_part_that_8_bits_would_spoil_is_left_as_it_is_on_every_start(tmp_path, caplog):
    """A huge input with no weight is harmless in float32, and takes all the precision from its group."""

    def with_an_outlier(config, tensors):
        gain = "model.prediction_head.layers.0.norm.weight"
        tensors[gain][3] = 1000
        for name in "gate_proj", "up_proj":
            tensors[f"model.prediction_head.layers.0.ffn.{name}.weight"][:, 3] = 0
        return config, tensors

    model = parity_cases.rewritten(tmp_path, with_an_outlier)
    for _ in range(2):
        caplog.clear()
        assert quantised_parts(Rig(model, parity_cases.VOICES, quantize="w8a8")) == {"language", "decoder", "semantic"}
        assert "The diffusion head is left unquantised" in caplog.text


def test_a_warm_start_quantises_nothing_and_speaks_the_same(monkeypatch):
    wanted, packed, pack = (
        say(Rig(parity_cases.CHECKPOINT, parity_cases.VOICES, quantize="w8a8")),
        [],
        KernelFormat.pack,
    )
    monkeypatch.setattr(
        KernelFormat, "pack", lambda format, weight: (packed.append(format.panels), pack(format, weight))[1]
    )
    assert say(Rig(parity_cases.CHECKPOINT, parity_cases.VOICES, quantize="w8a8")) == wanted
    assert set(packed) == {Panels.FLOAT32}  # The voice encoder and the connectors.


def test_a_file_that_was_cut_short_is_converted_again(weights_folder):
    wanted = say(Rig(parity_cases.CHECKPOINT, parity_cases.VOICES, quantize="w8a8"))
    for file in weights_folder.glob("*/*"):
        os.truncate(file, file.stat().st_size // 2 * (file.suffix != ".db"))
    assert say(Rig(parity_cases.CHECKPOINT, parity_cases.VOICES, quantize="w8a8")) == wanted


def test_a_full_disk_stops_only_workers_that_share_their_weights(monkeypatch, caplog):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    assert say(Rig(parity_cases.CHECKPOINT, parity_cases.VOICES, quantize="w8a8"))
    assert caplog.text.count("Converted weights cannot be kept") == 1
    with pytest.raises(SetupError, match="Free some space"):
        Rig(parity_cases.CHECKPOINT, parity_cases.VOICES, sharers=2)


def test_workers_of_one_host_map_the_same_converted_weights(weights_folder):
    stamps = []
    for quantize in "none", "int8", "w8a8", "none":  # The others' files must not be taken for the first's.
        rig = Rig(parity_cases.CHECKPOINT, parity_cases.VOICES, sharers=2, quantize=quantize)
        stamps.append({path: path.stat().st_mtime_ns for path in weights_folder.rglob("*_panels.*")})
        assert parity.score(parity_cases.CASES[1], say(rig)) >= (60 if quantize == "none" else 15)
        assert rig.family.model.language.outputs[0].mlp.up.packed.untyped_storage().resizable() is False
    assert stamps[0].items() < stamps[1].items() < stamps[2].items() == stamps[3].items()


def test_the_cache_drops_only_what_no_start_has_used_for_a_month(weights_folder):
    Rig(parity_cases.CHECKPOINT, parity_cases.VOICES, quantize="w8a8")
    [own] = weights_folder.iterdir()
    files = {path: path.stat().st_mtime_ns for path in own.glob("*_panels.*")}
    for folder, days in (own, 40), (weights_folder / "old", 31), (weights_folder / "recent", 29):
        folder.mkdir(exist_ok=True)
        (folder / "tensor").touch()
        os.utime(folder, (time.time() - days * 86400,) * 2)
    Rig(parity_cases.CHECKPOINT, parity_cases.VOICES, quantize="w8a8")
    assert {folder.name for folder in weights_folder.iterdir()} == {own.name, "recent"}
    assert files and files == {path: path.stat().st_mtime_ns for path in files}


def test_without_our_kernels_it_is_refused():
    with pytest.raises(SetupError, match=r"w8a8 needs an x86 CPU.*try int8"):
        Rig(parity_cases.CHECKPOINT, parity_cases.VOICES, quantize="w8a8", dtype="float16")
