"""Which device is taken, and what is said of one that cannot be. torch's answers about a card are made up."""

import os
from unittest import mock

import pytest
import torch
from torch.torch_version import TorchVersion

from workerpool.engine.runtime.device import choose_device
from workerpool.errors import SetupError

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver by"
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nFor debugging consider"


@pytest.fixture
def cards(monkeypatch, tmp_path):
    """A machine with NVIDIA's driver. For each card, give the error that a kernel raises there, or None."""
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)

    def install(*errors, at_init=None, built=True):
        def ones(size, device):
            if errors[device.index]:
                raise RuntimeError(errors[device.index])
            return torch.zeros(size)

        monkeypatch.setattr(torch, "ones", ones)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
        monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", mock.Mock())
        monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=at_init and RuntimeError(at_init)))
        answers = {"device_count": len(errors), "get_device_name": "GTX 1080", "get_device_capability": (6, 1)}
        for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_80"], "set_device": None}).items():
            monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=answer))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: mock.Mock(uuid=f"id-{index}"))

    return install


@pytest.mark.parametrize(
    ("errors", "how", "said"),
    [
        ([], {"built": False}, "is built without CUDA; install another build"),
        ([None], {"at_init": TOO_OLD}, "too old (found version 12020).); update it"),
        ([], {"at_init": "No CUDA GPUs are available"}, "(No CUDA GPUs are available); check nvidia-smi"),
        ([NO_KERNEL], {}, f"the GTX 1080 is sm_61, and torch {torch.__version__} is built for sm_75, sm_80"),
        (["CUDA error: out of memory\nFor debugging"], {}, "(CUDA error: out of memory); see in nvidia-smi"),
    ],
)
def test_a_card_that_cannot_be_used_is_explained(cards, caplog, errors, how, said):
    cards(*errors, **how)
    assert choose_device("auto") == torch.device("cpu")
    assert said in caplog.text
    with pytest.raises(SetupError) as refusal:
        choose_device("cuda")
    assert said in refusal.value.message


def test_auto_passes_over_a_card_that_is_too_old(cards):
    cards(NO_KERNEL, None)
    assert choose_device("auto") == torch.device("cuda:1")
    with pytest.raises(SetupError, match="sees 2 CUDA devices"):
        choose_device("cuda:2")


@pytest.mark.parametrize(
    ("errors", "free", "wanted"), [((None, None), 20000, 1), ((None, NO_KERNEL), 20000, 0), ((None, None), "[N/A]", 0)]
)
def test_auto_takes_the_card_with_the_most_free_memory(cards, tmp_path, errors, free, wanted):
    cards(*errors)
    table = f"GPU-id-1, {free}, 24000\nGPU-hidden, 80000, 80000\nGPU-id-0, 900, 24000"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{table}'\n")
    assert choose_device("auto") == torch.device("cuda", wanted)


@pytest.mark.parametrize("visible", ["", "-1"])
def test_cards_that_the_user_hid_get_no_warning(cards, caplog, monkeypatch, visible):
    cards(at_init="No CUDA GPUs are available")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (choose_device("auto"), caplog.text) == (torch.device("cpu"), "")


@pytest.mark.parametrize(("version", "works"), [("2.11.0", False), ("2.9.1", False), ("2.13.0", True), ("3.0", True)])
def test_a_mac_needs_a_recent_torch(monkeypatch, caplog, version, works):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert choose_device("auto").type == ("mps" if works else "cpu")
    assert (f"MPS needs torch 2.13, and this is {version}" in caplog.text) != works
    if not works:
        with pytest.raises(SetupError, match="upgrade torch"):
            choose_device("mps")
