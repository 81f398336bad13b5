import importlib.util
import shutil

import pytest

from tests.cluster.loopback import PATH, need, run_isolated

# Each runs a whole file, whose tests have the usual limit apiece.
pytestmark = pytest.mark.timeout(3600)


def test_a_ray_cluster(tmp_path):
    need(importlib.util.find_spec("ray"), "the ray extra")
    run_isolated("on_ray.py", tmp_path)


def test_two_fronts_behind_haproxy(tmp_path):
    need(shutil.which("haproxy", path=PATH), "haproxy")
    run_isolated("behind_haproxy.py", tmp_path)
