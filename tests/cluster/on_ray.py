"""A real Ray cluster. test_isolated.py runs this file, in order, in a network that has only loopback."""

import contextlib
import http.server
import os
import shlex
import signal
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

from tests import parity
from tests.cluster.callers import PARITY_DB, Callers, check_all_parity, check_parity, processed, workers
from tests.cluster.loopback import assert_isolated
from tests.http.stage import ask
from tests.support import Daemon, free_port, until
from tools import parity_cases
from workerpool.cli import main
from workerpool.settings import cache_folder

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module", autouse=True)
def kept_on_loopback():
    """Even with usage statistics off, a head reports home, and without this file it asks cloud metadata addresses."""
    assert_isolated()
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,  # Short enough for a socket's path.
        http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as reports,
    ):
        threading.Thread(target=reports.serve_forever, daemon=True).start()
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            XDG_CACHE_HOME=str(cache_folder().parent),  # Keeps the built kernels.
            HOME=home,
            RAY_TMPDIR=home,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL=f"http://127.0.0.1:{reports.server_port}/",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        )
        os.environ.pop("RAY_ADDRESS", None)
        yield
        reports.shutdown()


@pytest.fixture(scope="module")
def cluster(kept_on_loopback):
    """Each node has room for one decode worker. The head's GPU exists only for Ray."""
    from ray.cluster_utils import Cluster

    head = {"num_cpus": 2, "num_gpus": 1, "resources": {"decode": 1, "prefill": 1}, "include_dashboard": False}
    nodes = Cluster(initialize_head=True, head_node_args=head)
    nodes.add_node(num_cpus=1, resources={"decode": 1})
    yield nodes
    nodes.shutdown()


def workers_on(node, daemon):
    [raylet] = node.all_processes["raylet"]
    below = {process.pid for process in psutil.Process(raylet.process.pid).children(recursive=True)}
    return [worker for worker in workers(daemon) if worker["pid"] in below]


def gone(process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def refusal(*flags, **options) -> str:
    with Daemon(*flags, wait=False, **options) as daemon:
        assert daemon.process.wait(300) == 2
    assert "Traceback" not in daemon.log
    [line] = [line for line in daemon.log.splitlines() if line.startswith("workerpool: ")]
    return line


@pytest.fixture(scope="module")
def server(cluster):
    flags = ["--ray", cluster.address, "--ray_roles", "--device", "cpu", "--workers", 2, "--prefill_workers", 1]
    with Daemon(*flags, "--voices", parity_cases.VOICES, model=parity_cases.CHECKPOINT) as daemon:
        yield daemon


def test_parity_with_kv_that_crosses_nodes(cluster, server):
    roles = [[worker["role"] for worker in workers_on(node, server)] for node in cluster.list_all_nodes()]
    assert roles == [["decode", "prefill"], ["decode"]]
    check_all_parity(server)
    check_all_parity(server, stream=True)
    assert processed(server, "prefill") == [2 * len(parity_cases.CASES)]
    assert all(processed(server, "decode"))
    mapped = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "_raylet" not in mapped
    assert "libtorch" not in mapped


def test_a_files_jobs_run_on_both_nodes_and_join_in_order(server):
    case, before = parity_cases.CASES[0], processed(server, "decode")
    options = parity_cases.options(case) | {
        "text": f"{case['script']} [pause 1s] Yes.",
        "normalize": True,
        "format": "pcm",
    }
    pcm, first = server.tts(**options).body, 6400 * case["frames"]
    assert processed(server, "decode") == [count + 1 for count in before]
    assert parity.score(case, pcm[:first]) >= PARITY_DB
    assert (pcm[first : first + 48_000], any(pcm[first + 48_000 :])) == (bytes(48_000), True)


def test_a_lost_node_loses_no_whole_reply(cluster, server):
    [node] = cluster.worker_nodes
    [victim] = workers_on(node, server)
    process = psutil.Process(victim["pid"])

    def state():
        return workers(server)[victim["id"]]

    def frozen_at_work():
        """Its last packets may be on their way, so look more than once."""
        process.suspend()
        if not (working := all(state()["active"] for _ in range(20))):
            process.resume()
        return working

    with Callers(
        6, lambda number: check_parity(server, parity_cases.CASES[number % len(parity_cases.CASES)])
    ) as callers:
        callers.let_finish(6)
        until(frozen_at_work)
        cluster.remove_node(node, allow_graceful=False)
        until(lambda: state()["restarts"])
        callers.let_finish(6)
    until(lambda: gone(process))
    until(lambda: state()["loading"] == "waiting for a Ray node with 1 CPU and 1 decode")

    spare = cluster.add_node(num_cpus=1, resources={"decode": 1})
    until(lambda: state()["state"] == "ready")
    [returned] = workers_on(spare, server)
    check_all_parity(server)
    assert state()["processed"] > returned["processed"]


def test_a_drain_finishes_its_work_though_relays_get_the_signal_too(server):
    processes = [psutil.Process(worker["pid"]) for worker in workers(server)]
    for process in processes:
        process.suspend()
    accepted = [ask(server, **parity_cases.options(case)) for case in parity_cases.CASES]
    until(lambda: server.health()["queue_size"] == len(accepted))
    front = psutil.Process(server.process.pid)
    for process in front, *front.children():
        process.send_signal(signal.SIGTERM)
    until(lambda: server.health()["status"] == "draining")
    for process in processes:
        process.resume()
    for case, connection in zip(parity_cases.CASES, accepted, strict=True):
        assert parity.score(case, connection.getresponse().read()) >= PARITY_DB
    assert server.process.wait(120) == 0
    assert "is replaced" not in server.log.partition("Draining")[2]
    assert "Traceback" not in server.log
    until(lambda: all(map(gone, processes)))


def test_workers_die_with_a_killed_front(cluster):
    with Daemon("--ray", cluster.address, "--device", "cpu", "--ray_cpus", 2, "--memory_per_worker", "1GiB") as daemon:
        assert daemon.tts("Hi.").status == 200
        worker = psutil.Process(workers(daemon)[0]["pid"])
        family = [worker, worker.parent(), *psutil.Process(daemon.process.pid).children()]
    until(lambda: all(map(gone, family)))


def test_auto_takes_a_gpu_and_a_workers_own_reason_comes_back(cluster):
    line = refusal("--ray", cluster.address, "--memory_per_worker", "0.5", model="/nowhere")
    assert "cuda:0" in line or "/nowhere" in line  # The second, on a machine that does have a GPU.


def test_a_cluster_without_room_is_one_line(cluster):
    flags = ["--ray", cluster.address, "--device", "cuda", "--memory_per_worker", "0.25", "--ray_cpus", 99]
    # A timeout under 30 s would also shorten the time allowed for joining Ray.
    assert "no Ray node has 99 CPU and 0.25 GPU free" in refusal(*flags, "--worker_timeout", 30)


def test_an_unreachable_cluster_is_one_line(cluster):
    """With the cluster's token in place, only the address is wrong."""
    address = f"127.0.0.1:{free_port()}"
    line = refusal("--ray", address, "--worker_timeout", 2)
    assert f"cannot join the Ray cluster at {address}" in line
    assert line.endswith("(waited 2 s)")


def test_ray_accepts_the_commands_of_a_plan(capsys):
    from ray.scripts.scripts import start

    assert main(["plan", str(EXAMPLES / "ray-cluster.toml")]) == 0
    commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines() if "ray.scripts" in line]
    nodes = [start.make_context("start", words[words.index("start") + 1 :]).params for words in commands]
    assert [(node["head"], node["num_gpus"]) for node in nodes] == [(True, 0), *[(False, 2)] * 3, (False, 0)]
