"""systemd's own parser judges the units."""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from workerpool.cli import main, serve
from workerpool.cli.flags import settings_from
from workerpool.cli.systemd import render_unit
from workerpool.errors import SetupError
from workerpool.http import HttpSettings
from workerpool.settings import Settings


@pytest.fixture
def unit(capsys):
    def printed(*flags):
        assert main(["unit", *map(str, flags)]) == 0
        return capsys.readouterr().out

    return printed


@pytest.fixture
def analyze(tmp_path):
    if not shutil.which("systemd-analyze") and os.environ.get("CI") != "true":
        pytest.skip("needs systemd-analyze")

    def analyzed(text, *verb, level="info"):
        (file := tmp_path / "workerpool.service").write_text(text)
        env = os.environ | {"SYSTEMD_LOG_LEVEL": level}
        done = subprocess.run(["systemd-analyze", *verb, file], capture_output=True, text=True, env=env)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return analyzed


def setting(text, name):
    return re.findall(f"^{name}=(.*)", text, re.MULTILINE)


@pytest.mark.parametrize("flags", [[], ["--host", "0.0.0.0", "--port", 80, "--api_key_file", "/etc/tts key"]])
def test_the_unit_is_valid_and_hardened(unit, analyze, flags):
    text = unit(*flags)
    assert "workerpool.service" not in analyze(text, "verify")  # It only warns of a line that it cannot read.
    [exposure] = re.findall(r"exposure level for \S+ (\d+\.\d)", analyze(text, "security", "--offline=true"))
    assert float(exposure) <= 3
    assert setting(text, "Type") == ["notify"]


def test_systemd_reads_back_every_word(analyze, tmp_path):
    (program := tmp_path / "50% of $HOME").symlink_to(sys.executable)
    words = ["two words", "%h", "100%", "$HOME", "${HOME}", 'a"b', "it's", "back\\", "\\n", ";", "#", "", "é声"]
    text = render_unit(
        "100% %h", [str(program), *words], environment={"A": 'b "%h" $c'}, reads=[Path("/home/a b:%h")], notify=False
    )
    assert "workerpool.service" not in analyze(text, "verify")
    dump = analyze(text, "verify", level="debug")
    [line] = re.findall(r"ExecStart:\s+Command Line: (.*)", dump)
    parsed = [word.replace("\\$", "$") for word in shlex.split(line)]
    assert parsed == [str(program), *(word.replace("$", "$$") for word in words)]  # `$$` is undone at the start.
    for expected in "Description: 100% %h\n", 'Environment: A=b "%h" $c\n', "BindReadOnlyPaths: /home/a b:%h:":
        assert expected in dump


@pytest.mark.parametrize(
    ("description", "command"),
    [("a\nUser=root", ["/bin/true"]), ("a\\", ["/bin/true"]), ("a", ["/bin/true", "b\nc"]), ("a", ["/it's/python"])],
)
def test_what_a_unit_cannot_hold_is_refused(description, command):
    with pytest.raises(SetupError):
        render_unit(description, command)


def test_the_service_gets_the_same_settings(unit, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my model").mkdir()
    with monkeypatch.context() as shell:
        shell.setenv("WORKERPOOL_WORKERS", "3")
        origins = ["--cors_origin", "http://a", "--cors_origin", "http://b"]
        text = unit("--model", "my model", "--voices", "v", "--no_compile", "--drain_timeout", 300, *origins)
    serve.add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args(shlex.split(setting(text, "ExecStart")[0])[4:])
    paths = {"model": str(tmp_path / "my model"), "voices": str(tmp_path / "v")}
    assert settings_from(args, Settings) == Settings(workers=3, no_compile=True, **paths)
    assert settings_from(args, HttpSettings) == HttpSettings(drain_timeout=300, cors_origin=("http://a", "http://b"))
    assert int(setting(text, "TimeoutStopSec")[0]) > 300
    assert setting(text, "BindPaths") == [paths["voices"]]


def test_named_keys_are_read_in_place_and_reloaded(unit, analyze, monkeypatch):
    monkeypatch.setattr("grp.getgrnam", {"workerpool-keys": ("workerpool-keys",)}.__getitem__)
    text = unit("--host", "0.0.0.0", "--api_keys", "/home/ann/tts/keys.toml")
    assert "workerpool.service" not in analyze(text, "verify")
    assert setting(text, "ExecReload") == ['/bin/sh -c "kill -HUP $$MAINPID"']
    assert setting(text, "SupplementaryGroups") == ["workerpool-keys"]
    assert "/home/ann/tts" in setting(text, "BindReadOnlyPaths")
    assert setting(unit(), "ExecReload") == []
    assert main(["unit", "--host", "0.0.0.0", "--api_keys", "/etc/keys.toml", "--wyoming_port", "10200"]) == 2


def test_the_service_finds_its_adapters(unit, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("workerpool.cli.systemd.HIDDEN_FOLDERS", [tmp_path])
    (tmp_path / "mine").mkdir()
    text = unit("--lora", "a=mine", "--lora", "b=maker/adapter")
    serve.add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args(shlex.split(setting(text, "ExecStart")[0])[4:])
    assert settings_from(args, Settings).adapters == {"a": str(tmp_path / "mine"), "b": "maker/adapter"}
    assert setting(text, "BindReadOnlyPaths") == [str(tmp_path / "mine")]


@pytest.mark.parametrize(("present", "named"), [("video render", ["video render"]), ("video", ["video"]), ("", [])])
def test_it_names_only_the_groups_that_exist(unit, monkeypatch, present, named):
    monkeypatch.setattr("grp.getgrnam", {name: (name,) for name in present.split()}.__getitem__)
    assert setting(unit(), "SupplementaryGroups") == named


def test_the_sandbox_shows_what_a_folder_links_to(unit, analyze, tmp_path, monkeypatch):
    monkeypatch.setattr("workerpool.cli.systemd.HIDDEN_FOLDERS", [tmp_path])
    links = {
        "hub/models--a--b/snapshots/c/model.safetensors": "../../blobs/etag",
        "hub/models--a--b/blobs/etag": "../../blobs/12/1234",
        "hub/models--a--b/snapshots/c/tokenizer.json": tmp_path / "my links/tokenizer.json",
        "my links/tokenizer.json": "../private/tokenizer.json",
        "voices/ann.wav": "../private/ann.wav",
        "voices/loop.wav": "loop.wav",
    }
    for name, target in links.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).symlink_to(target)
    text = unit("--model", tmp_path / "hub/models--a--b/snapshots/c", "--voices", tmp_path / "voices")
    assert "workerpool.service" not in analyze(text, "verify")
    shown = re.findall(rf"BindReadOnlyPaths: -?{tmp_path}/([^:]*)", analyze(text, "verify", level="debug"))
    assert set(shown) == {
        *("hub/models--a--b/snapshots/c", "hub/models--a--b/blobs", "hub/blobs"),
        *("my links/tokenizer.json", "private/tokenizer.json", "private/ann.wav"),
    }


@pytest.mark.parametrize("flag", ["--model", "--voice", "--voices", "--api_key_file"])
@pytest.mark.parametrize("path", ["~no-such-user/x", "x" * 300], ids=["unknown home", "too long"])
def test_a_path_that_cannot_exist_here_is_passed_on(unit, flag, path):
    assert path in unit(flag, path)


def test_the_key_stays_out_of_the_unit(unit, monkeypatch, capsys):
    assert main(["unit", "--api_key", "sesame"]) == 2
    assert main(["unit", "--host", "0.0.0.0"]) == 2
    monkeypatch.setenv("WORKERPOOL_API_KEY", "sesame")
    assert main(["unit"]) == 2
    refusals = capsys.readouterr()
    assert (refusals.out, refusals.err.count("--api_key_file")) == ("", 3)
    text = unit("--api_key_file", "/etc/workerpool/key")
    monkeypatch.setenv("WORKERPOOL_API_KEY_FILE", "/etc/workerpool/key")
    assert unit() == text
    assert "sesame" not in text
    assert setting(text, "LoadCredential") == ["api_key:/etc/workerpool/key"]


def test_the_service_can_read_its_lexicon(unit, tmp_path, monkeypatch):
    monkeypatch.setattr("workerpool.cli.systemd.HIDDEN_FOLDERS", [tmp_path])
    monkeypatch.chdir(tmp_path)
    text = unit("--lexicon", "words.json")
    assert f"--lexicon={tmp_path}/words.json" in setting(text, "ExecStart")[0]
    assert setting(text, "BindReadOnlyPaths") == [f"{tmp_path}/words.json"]
