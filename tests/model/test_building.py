"""Built code in a cache that is damaged, read-only or shared, and on a machine that lacks a tool."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import torch._inductor.config

from tests.support import READBACK
from workerpool.engine.runtime import compilation
from workerpool.model import inductor, kernels
from workerpool.model.cache import writable_folder
from workerpool.model.checkpoint import SavedCheckpoint
from workerpool.model.placement import choose_placement
from workerpool.settings import Settings

pytestmark = pytest.mark.compiler


@pytest.fixture(scope="module")
def library():
    return Path(kernels.best().library._name)


@pytest.fixture
def cache(library, tmp_path, monkeypatch):
    """An empty cache and temporary folder. To save time, the compiler copies a library that is built already."""
    compiler = tmp_path / "c++"
    compiler.write_text(f'#!/bin/sh\nfor last; do :; done\necho >> "{tmp_path}/builds"\ncp "{library}" "$last"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "cache" / "workerpool"


@pytest.fixture
def unwritable(cache):
    cache.parent.write_text("A file in the folder's place stops root too.")


@pytest.fixture
def builds(tmp_path):
    return lambda: (tmp_path / "builds").read_text().count("\n")


@pytest.mark.parametrize("damage", [lambda data: data[:5000], lambda data: b"", lambda data: bytes(len(data))])
def test_damaged_kernels_are_built_again(cache, library, builds, damage):
    kernels.build()
    kernels.build()
    assert builds() == 1
    [file] = cache.iterdir()
    file.unlink()  # This process has it mapped.
    file.write_bytes(damage(library.read_bytes()))
    assert kernels.build().product
    assert (builds(), [each.read_bytes() for each in cache.iterdir()]) == (2, [library.read_bytes()])


def test_without_a_writable_cache_everything_goes_to_one_temporary_folder(unwritable, builds, tmp_path, caplog):
    assert kernels.build()._name == kernels.build()._name
    assert builds() == 1
    shared = choose_placement(Settings(), torch.device("cpu"), 2, SavedCheckpoint(READBACK)).converted.folder
    [temporary] = (tmp_path / "tmp").iterdir()
    assert shared.is_relative_to(temporary)
    assert inductor.folder().is_relative_to(temporary)
    [warning] = caplog.messages
    assert "set XDG_CACHE_HOME" in warning


def test_kernels_that_cannot_be_kept_still_have_a_name_of_their_own(cache, monkeypatch):
    """Converted weights go by it, and each build lays them out differently."""
    monkeypatch.setattr(shutil, "copy", lambda *_: Path("/dev/null/full").read_bytes())
    assert len({kernels.Kernels("", kernels.build(flag)).key for flag in ("-DONE", "-DOTHER")}) == 2


def test_a_temporary_folder_that_others_can_write_is_not_used(unwritable, tmp_path):
    (open_to_all := tmp_path / "tmp" / f"workerpool-{os.getuid()}").mkdir()
    open_to_all.chmod(0o777)
    assert writable_folder() != open_to_all
    assert writable_folder().stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("compiler", "said"),
    [("no-such-compiler", "Install g++"), ("sh -c 'echo error: the disk is full >&2; exit 1'", "the disk is full")],
)
def test_a_failed_build_names_its_cause(cache, monkeypatch, caplog, compiler, said):
    monkeypatch.setenv("CXX", compiler)
    assert kernels.best.__wrapped__() is None
    assert said in caplog.text


def test_each_kind_of_processor_has_its_own_compiled_code(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(inductor, "CPU_INFO", tmp_path / "cpuinfo")

    def folder(flags, mhz, cores=1):
        inductor.CPU_INFO.write_text(f"model\t\t: 1\ncpu MHz\t\t: {mhz}\nflags\t\t: {flags}\n\n" * cores)
        monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(cache.parent)})
        inductor.use_disk_cache()
        return os.environ["TORCHINDUCTOR_CACHE_DIR"]

    assert folder("avx2", 2000) == folder("avx2", 3000, cores=8) != folder("avx2 avx512f", 2000)


def test_a_library_that_inductor_left_half_written_is_deleted(cache, library):
    whole = shutil.copy(library, inductor.folder() / "whole.so")
    (inductor.folder() / "cut.so").write_bytes(library.read_bytes()[:-1])
    (inductor.folder() / "empty.so").touch()
    inductor.prepare()
    assert list(inductor.folder().iterdir()) == [whole]


def test_what_compiling_lacks_is_named(cache, tmp_path, monkeypatch, caplog):
    def fail():
        raise RuntimeError("C++ compile error " * 100)

    assert inductor.advice() == ""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sysconfig.get_path", lambda *_, **__: str(tmp_path))
    with torch._inductor.config.patch(cpp_cache_precompile_headers=True):
        assert not compilation.compile_regions([], tolerance=0, warm_up=fail)
        assert not torch._inductor.config.cpp_cache_precompile_headers
    assert "Install openssl" in caplog.text
    assert "Python.h is missing" in caplog.text
