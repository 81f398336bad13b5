"""Which build of the kernels a machine gets. AMX is emulated, so these run on any processor."""

import shutil

import pytest
import torch

from tests.model.builds import EMULATED_AMX, built, draw, format_of, linear
from workerpool.model import kernels
from workerpool.model.kernels import building
from workerpool.model.kernels.matrix import Panels

pytestmark = pytest.mark.compiler


@pytest.fixture
def with_amx(monkeypatch, tmp_path):
    """A processor whose best instructions are AMX, and whose next best are this one's own vectors."""
    vectors = next(target for target in kernels.targets_here() if target != "AMX")
    monkeypatch.setitem(
        kernels.TARGETS, "AMX", (*EMULATED_AMX, *kernels.TARGETS["AVX2"] * (vectors != "portable"), "-DFOR_TESTS")
    )
    monkeypatch.setattr(kernels, "targets_here", lambda: ["AMX", vectors])
    monkeypatch.setattr(kernels.inductor, "folder", lambda: tmp_path)
    built.cache_clear()  # These tests move the threshold of a library that others use too.
    yield vectors
    built.cache_clear()


def test_amx_is_left_out_if_the_operating_system_refuses_it(with_amx, monkeypatch, caplog):
    monkeypatch.setenv("REFUSE_AMX", "1")
    assert kernels.best.__wrapped__().target == with_amx
    assert "do without AMX (the operating system refuses it)" in caplog.text


@pytest.mark.parametrize(("wins_from", "rows"), [(1, 4), (11, 16), (100, None)])
def test_amx_takes_over_from_the_rows_at_which_it_wins_and_a_restart_keeps_that(with_amx, monkeypatch, wins_from, rows):
    thresholds, use_amx = [], kernels.use_amx
    monkeypatch.setattr(
        kernels, "use_amx", lambda library, *rows: (thresholds.append(rows[0]), use_amx(library, *rows))
    )
    monkeypatch.setattr(
        kernels, "_seconds", lambda library, matrix, count: wins_from * 0.8 if thresholds[-1] <= count else count
    )
    for _ in range(2):
        assert kernels.best.__wrapped__().target == ("AMX" if rows else with_amx)
        assert rows is None or thresholds[-1] == rows
        monkeypatch.setattr(kernels, "_seconds", None)


def test_a_build_whose_product_is_wrong_is_not_used(monkeypatch, tmp_path, caplog):
    sources = shutil.copytree(building.FOLDER, tmp_path / "kernels")
    header = sources / "rotated.h"
    header.write_text(header.read_text().replace("-128u * totals", "-127u * totals"))
    monkeypatch.setattr(building, "FOLDER", sources)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(kernels.TARGETS, "portable", ("-O0",))
    monkeypatch.setattr(kernels, "targets_here", lambda: ["portable"])
    assert kernels.best.__wrapped__() is None
    assert "its ROTATED_INT8 product is wrong" in caplog.text


@pytest.mark.skipif("AVX2" not in kernels.targets_here(), reason="needs a compiler for x86")
@pytest.mark.parametrize("target", ["AVX512", "AMX"])
def test_instructions_that_this_processor_may_lack_still_compile(target):
    assert kernels.build(*kernels.TARGETS[target], "-O1", "-Wall", "-Werror").product


def test_one_builds_amx_threshold_is_not_anothers():
    x, format = draw(20, 64), format_of("emulated AMX", Panels.BFLOAT16_FOR_AMX)
    product = linear(format, draw(8, 64))
    on_amx = product(x)
    kernels.use_amx(built("portable").library, kernels.NEVER, kernels.NEVER)
    assert torch.equal(product(x), on_amx)
    assert not torch.equal(product(x[:1]), on_amx[:1])
