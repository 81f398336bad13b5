import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cluster.loopback import PATH, need
from workerpool.cli import main, serve
from workerpool.cli.flags import settings_from
from workerpool.http import HttpSettings
from workerpool.pool.supervisor import plan_workers
from workerpool.settings import Settings

EXAMPLES = {file.stem: file for file in (Path(__file__).parents[2] / "examples").glob("*.toml")}
TWO, BOX, RAY = "two-fronts", "gpu-box", "ray-cluster"


@pytest.fixture
def edited(tmp_path):
    def edit(example, changes):
        text = EXAMPLES[example].read_text()
        for old, new in changes.items():
            assert old in text
            text = text.replace(old, new)
        (file := tmp_path / "topology.toml").write_text(text)
        return str(file)

    return edit


@pytest.fixture
def plan(edited, capsys):
    """Each command's words, by its name."""

    def commands(example, changes=None, *flags):
        assert main(["plan", edited(example, changes or {}), *map(str, flags)]) == 0
        found = re.findall(r"^# workerpool-(\S+) on \S+\n(.*)", capsys.readouterr().out, re.MULTILINE)
        return {name: shlex.split(line) for name, line in found}

    return commands


def as_served(words):
    serve.add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args(words[words.index("-m") + 2 :])
    return settings_from(args, Settings), settings_from(args, HttpSettings)


def flag(words, name):
    [value] = [word.partition("=")[2] for word in words if word.startswith(f"{name}=")]
    return value


def test_each_role_lands_on_its_device(plan):
    changes = {'role = "prefill"': 'role = "prefill"\nper_device = 2', '"cuda:1", "cuda:2"]': '"cuda:3"]'}
    changes['devices = ["cuda:3"]'] = 'devices = ["cuda:1"]'
    settings, http = as_served(plan(BOX, changes)["front-main"])
    placed = [(worker.start.role, worker.start.device, worker.start.sharers) for worker in plan_workers(settings)]
    assert placed == [("decode", "cuda:0", 1), ("decode", "cuda:3", 1), *[("prefill", "cuda:1", 2)] * 2]
    assert (http.host, settings.prefill_min_bytes) == ("10.0.0.10", 1000)


def test_fronts_that_share_a_device_are_told_their_share(plan):
    commands = plan(TWO, {"cores = 2": "cores = 16", "[hosts.here]": 'policy = "round_robin"\n[hosts.here]'})
    for name in "front-blue", "front-green":
        settings, _ = as_served(commands[name])
        assert (settings.memory_fraction, settings.policy) == (0.45, "round_robin")
        assert flag(commands[name], "OMP_NUM_THREADS") == "8"


def test_a_ray_plan(plan):
    commands = plan(RAY)
    nodes = [f"ray-{host}" for host in ("web1", "gpu1", "gpu2", "gpu3", "web2")]
    assert list(commands) == [*nodes, "front-blue", "front-green", "proxy"]
    assert json.loads(flag(commands["ray-gpu3"], "--resources")) == {"direct": 4}
    assert flag(commands["ray-gpu3"], "--address") == "10.0.0.1:6379"
    for name in *nodes, "front-blue", "front-green":
        assert flag(commands[name], "RAY_AUTH_TOKEN_PATH") == "/etc/workerpool/ray_token"
    assert flag(commands["ray-web2"], "--num-cpus") == "0"
    (blue, beside_proxy), (_, elsewhere) = as_served(commands["front-blue"]), as_served(commands["front-green"])
    assert (blue.ray, blue.ray_roles, blue.device, blue.workers) == ("10.0.0.1:6379", True, "cuda", 4)
    assert blue.memory_budget(80 * 2**30) == 32 * 2**30
    assert blue.memory_fraction == 0.4
    assert (beside_proxy.host, elsewhere.host) == ("127.0.0.1", "10.0.0.2")


def test_ray_needs_its_token_and_reports_nothing_in_commands_and_in_units(plan, tmp_path):
    snapshot = "/home/ann/hub/models--a--b/snapshots/c"
    commands = plan(RAY, setting(f'model = "{snapshot}"'), "--out", tmp_path)
    del commands["proxy"]
    for name, command in commands.items():
        unit = (tmp_path / f"workerpool-{name}.service").read_text()
        for words in command, " ".join(re.findall(r"(?m)^Environment=(.*)", unit)).split():
            assert {"RAY_AUTH_MODE=token", "RAY_USAGE_STATS_ENABLED=0", "RAY_USAGE_STATS_REPORT_URL="} <= set(words)
        assert "\nSupplementaryGroups=video\n" in unit
        assert "\nBindReadOnlyPaths=-/home/ann/hub/models--a--b/blobs\n" in unit
    assert "\nAfter=workerpool-ray-web2.service\n" in (tmp_path / "workerpool-front-green.service").read_text()


def test_cpu_workers_on_ray_reserve_their_cores(plan):
    commands = plan(TWO, {"cores = 2": "cores = 9", "[proxy]": '[ray]\nhead = "here"\n[proxy]'})
    assert as_served(commands["front-blue"])[0].ray_cpus == 4
    assert flag(commands["ray-here"], "--num-cpus") == "8"


def test_keyless_fronts_answer_to_the_proxys_name(plan):
    settings = '[settings]\nallow_anonymous = true\nallowed_host = ["tts.example.com"]\n[proxy]'
    _, http = as_served(plan(TWO, {"127.0.0.1": "fd00::1", "[proxy]": settings})["front-blue"])
    assert (http.host, http.allowed_host) == ("127.0.0.1", ("tts.example.com", "[fd00::1]:8000"))


def test_a_shell_reads_back_every_word(edited, capsys):
    folder = """/srv/it's "$HOME" `x`; *"""
    changes = {"/opt/workerpool/bin/python": shutil.which("echo"), "[settings]": f"[settings]\nvoices = '''{folder}'''"}
    assert main(["plan", edited(BOX, changes)]) == 0
    said = subprocess.run(["sh"], input=capsys.readouterr().out, capture_output=True, text=True, check=True)
    assert f" --voices={folder} --" in said.stdout


@pytest.mark.parametrize("example", [TWO, RAY])
def test_haproxy_accepts_the_configuration(plan, tmp_path, example):
    need(haproxy := shutil.which("haproxy", path=PATH), "haproxy")
    file = plan(example, {}, "--out", tmp_path / "out")["proxy"][-1]
    checked = subprocess.run([haproxy, "-c", "-dW", "-f", file], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr


def test_systemd_accepts_a_unit_for_each_command(plan, tmp_path):
    need(shutil.which("systemd-analyze") and shutil.which("haproxy", path=PATH), "systemd-analyze and haproxy")
    commands = plan(RAY, {'python = "/opt/workerpool/bin/python"': ""}, "--out", tmp_path / "out")
    units = [tmp_path / "out" / f"workerpool-{name}.service" for name in commands]
    checked = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert (checked.returncode, "workerpool-" in checked.stderr) == (0, False), checked.stderr
    assert "LoadCredential=api_key:/etc/workerpool/api_key\n" in units[-2].read_text()
    assert all("LoadCredential=ray_token:/etc/workerpool/ray_token\n" in unit.read_text() for unit in units[:-1])


def setting(line):
    return {"[settings]": f"[settings]\n{line}"}


def test_named_keys_let_a_front_serve_other_machines(plan, tmp_path):
    changes = {"api_key_file": "# api_key_file"} | setting('api_keys = "/etc/keys.toml"')
    assert as_served(plan(BOX, changes, "--out", tmp_path / "out")["front-main"])[1].api_keys == "/etc/keys.toml"
    assert "SupplementaryGroups=video workerpool-keys\n" in (tmp_path / "out/workerpool-front-main.service").read_text()


@pytest.mark.parametrize(
    ("example", "changes", "message"),
    [
        (TWO, {"8002": "8001"}, "fronts.green: fronts.blue has port 8001 of here"),
        (TWO, {"8002": "8000"}, "proxy: fronts.green has port 8000"),
        (RAY, {"port = 80\n": "port = 6379\n"}, "ray: proxy has port 6379"),
        (RAY, {"8001": "10002"}, "fronts.blue: Ray keeps ports"),
        (TWO, {"8002": "70000"}, "fronts.green.port: Expected `int` <= 65535"),
        (RAY, {"32GiB": "41GiB"}, "workers.blue: cuda:0 of gpu1 is oversubscribed: 2 x 41GiB is more than its 80GiB"),
        (RAY, {'"32GiB"': "0.51"}, "workers.blue: cuda:0 of gpu1 is oversubscribed"),
        (TWO, {"cores = 2": "cores = 1"}, "workers.blue and workers.green: cpu of here is oversubscribed"),
        (TWO, {"cores = 2": ""}, "hosts.here: it has CPU workers"),
        (TWO, {"32GiB": "lots"}, "hosts.here: the memory of cpu, 'lots', is not a size"),
        (BOX, {'"decode"': '"direct"'}, "workers.reader: fronts.main has no decode workers"),
        (BOX, {'"prefill"': '"direct"'}, "workers.speakers: fronts.main has no prefill workers"),
        (BOX, {'"prefill"': '"reader"'}, "workers.reader.role: Invalid enum value 'reader'"),
        (BOX, {'["cuda:3"]': '["cuda:4"]'}, "workers.reader: there is no device 'cuda:4'"),
        (BOX, {'role = "prefill"': "spare = true"}, "workers.reader: a spare needs [ray]"),
        (BOX, {"port =": "prot ="}, "fronts.main: Object contains unknown field `prot`"),
        (TWO, {'front = "green"': 'front = "blue"'}, "fronts.green: it has no workers"),
        (TWO, {'front = "green"': 'front = "red"'}, "workers.green: there is no front 'red'"),
        (TWO, {'front = "green"': ""}, "workers.green: say which front"),
        (RAY, {'[ray]\nhead = "web1"': ""}, "workers.blue: fronts.blue is on another host"),
        (RAY, {'head = "web1"': 'head = "web9"'}, "ray: there is no host 'web9'"),
        (RAY, {"[ray]": '[ray]\ntoken_file = "/a\\nUser=root"'}, "ray.token_file: give an absolute path"),
        (RAY, {"10.0.0.2": "10.0.0.1"}, "hosts.web2: hosts.web1 has the address"),
        (RAY, {"10.0.0.2": "localhost"}, "hosts.web2: other hosts cannot reach"),
        (RAY, {"10.0.0.2": r"a\n    server b c"}, "hosts.web2: 'a\\n    server b c' is neither"),
        (TWO, {"fronts.blue": 'fronts."../blue"'}, "fronts: '../blue' cannot be a name"),
        (BOX, {"api_key_file": "# api_key_file"}, "fronts.main: 10.0.0.10 lets other machines in"),
        (TWO, {"[proxy]": '[proxy]\nbind = "0.0.0.0"'}, "proxy: 0.0.0.0 lets other machines in"),
        (BOX, {"workerpool/api_key": "key.txt"}, "api_key_file: give an absolute path that ends in /api_key"),
        (BOX, setting('api_key = "sesame"'), "settings: every user can read"),
        (BOX, setting("workers = 2"), "settings: workers follows from"),
        (BOX, setting("batch_per_worker = 0"), "settings: batch_per_worker: Expected `int` >= 1"),
        (BOX, setting('api_keys = "keys.toml"'), "settings: api_keys is read on other hosts"),
        (BOX, setting('lora = ["a=./mine"]'), "settings: lora is read on other hosts"),
        (BOX, setting("wyoming_port = 10200"), "fronts.main: wyoming_port has no key"),
        (TWO, {"[proxy]": "[settings]\nwyoming_port = 10200\n[proxy]"}, "settings: two fronts on one host"),
        (BOX, setting("colour = 1"), "settings: Unknown option 'colour'"),
        (BOX, setting('voices = "voices"'), "settings: voices is read on other hosts"),
        (BOX, setting('lexicon = "words.json"'), "settings: lexicon is read on other hosts"),
        (BOX, setting(r'model = "a\nb"'), "without control characters"),
        (BOX, {"[settings]": "[settings"}, "it is not TOML"),
    ],
)
def test_a_mistake_names_its_entry_and_writes_nothing(edited, tmp_path, capsys, example, changes, message):
    assert main(["plan", edited(example, changes), "--out", str(tmp_path / "out")]) == 2
    printed = capsys.readouterr()
    [line] = printed.err.splitlines()
    assert message in line
    assert not printed.out
    assert not (tmp_path / "out").exists()


def test_files_that_cannot_be_read_or_written(tmp_path, capsys):
    assert main(["plan", str(tmp_path / "missing.toml")]) == 2
    assert "missing.toml: cannot read it" in capsys.readouterr().err
    assert main(["plan", str(EXAMPLES[BOX]), "--out", os.devnull]) == 2
    assert "--out: cannot write" in capsys.readouterr().err
