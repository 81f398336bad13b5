"""Every fenced block of the manual is run as written, checked as an output, or excused here by name.

A `text` or `json` block is what the block before it prints, and a `log` block is a line of the server's log.
"""

import contextlib
import importlib
import itertools
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.audio.sounds import RATE, recording, sound_file
from tests.support import READBACK, TONES, Daemon, heard, until
from tools.readback import voice_sample
from workerpool import cli
from workerpool.cli.flags import settings_from
from workerpool.http import HttpSettings
from workerpool.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# A block is named by its page and some words that only it has.
EXCUSED = {
    ("README.md", "python3 run.py"): "installs packages, and runs these tests",
    ("architecture.md", "dispatcher"): "is a diagram",
    ("clients.md", "from livekit"): "needs LiveKit; tools/check_clients.py runs it",
    ("clients.md", "from pipecat"): "needs Pipecat; tools/check_clients.py runs it",
    ("clients.md", "AUDIO_TTS_ENGINE"): "is Open WebUI's environment",
    ("cluster.md", "--device cuda:0,cuda:1"): "needs two GPUs",
    ("cluster.md", "ray start"): "starts Ray on several machines",
    ("cluster.md", "sudo useradd"): "needs root",
    ("deployment.md", "[chatbot]"): "is a keys file",
    ("deployment.md", "daemon-reload"): "needs root and systemd",
    ("deployment.md", "groupadd"): "needs root and systemd",
    ("deployment.md", "proxy_pass"): "is nginx's configuration; tests/http/test_nginx.py runs it",
    ("deployment.md", "docker compose"): "needs a container engine",
    ("deployment.md", "terminationGracePeriodSeconds"): "needs Kubernetes",
    ("gpu.md", "--model random"): "loads a model at full size; tests/cli/test_check.py runs the command",
    ("gpu.md", "tools.gpu_run"): "downloads packages, and needs a GPU",
    ("load-testing.md", "--listeners"): "is a benchmark at full size",
    ("lora.md", "--lora hindi"): "needs adapters, and serves until it is stopped",
    ("monitoring.md", "OTEL_EXPORTER"): "installs packages, and serves until it is stopped",
    ("performance.md", "--peer_frames"): "is a benchmark",
    ("performance.md", "--model realtime"): "is a benchmark",
    ("sizing.md", "bench_front"): "is a benchmark",
    ("wyoming.md", "--wyoming_port"): "serves until it is stopped",
}

HELLO = [("hazel", "Hello there.")]
# Each audio file that a block leaves, with who says what in it. `played.wav` is what went to a player.
SAYS = {
    ("README.md", "curl"): {"hello.wav": HELLO},
    ("README.md", "TTSServer"): {"hello.wav": HELLO},
    ("api.md", "show.txt"): {
        "salt.wav": [("hazel", "Salt & pepper, please.")],
        "show.mp3": [("hazel", "Are we on?"), ("rowan", "We are.")],
        "played.wav": HELLO,
    },
    ("api.md", "/v1/audio/speech"): {"hello.mp3": HELLO},
    ("clients.md", "from openai"): {"hello.mp3": HELLO},
    ("clients.md", "from elevenlabs"): {"hello.mp3": HELLO},
    ("python.md", "seed=7"): {"0.wav": HELLO, "1.wav": [("hazel", "Goodbye.")]},
    ("python.md", "asyncio.gather"): {"0.wav": HELLO, "1.wav": [("hazel", "Goodbye.")]},
    ("python.md", "server.stream"): {"hello.pcm": HELLO, "goodbye.opus": [("hazel", "Goodbye.")]},
    ("say.md", "aplay"): {
        "hello.wav": HELLO,
        "played.wav": [("hazel", "Dinner is ready.")],
        "warm.opus": [("hazel", "The server is already warm.")],
    },
    ("say.md", "episode.mp3"): {
        "episode.mp3": [
            ("hazel", "Welcome back to Slow Travel. Tonight, the sleeper to Venice."),
            ("rowan", "Thanks for having me!"),
            ("hazel", "Do you really sleep?"),
        ]
    },
    ("scripts.md", "camp.wav"): {"camp.wav": [("hazel", "Pack the tent. And the stove."), ("rowan", "Already done.")]},
    ("voices.md", "voice=ann"): {"hello.wav": [("ann", "Hello there.")]},
    ("websocket.md", "input.cancel"): {"answer.wav": [("ivy", "Of course. I will put you through.")]},
}
# Voices are tones, which the readback checkpoint tells apart.
NAMES = dict(zip(TONES, ("hazel", "rowan", "ivy", "ann"), strict=True))

OUR_ADDRESS = re.compile(r"(localhost|127\.0\.0\.1):8000\b")
# Root, installers, Ray, a model that must be fetched or built, or an address that is not the test's own server.
UNSAFE = re.compile(
    r"(?i)(?<![a-z])(sudo|systemctl|pip|run\.py|ray|piper|random)(?![a-z])|--(model|host|port)\b"
    r"|://(?!OURS)|--url[ =](?!(http://)?OURS)|localhost|\d+(\.\d+){3}"
)
AUDIO = (".wav", ".mp3", ".opus", ".flac", ".pcm")


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    code: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    def is_named(self, page, words):
        return self.page == page and words in self.code

    def entry(self, table):
        return next((value for name, value in table.items() if self.is_named(*name)), None)


def blocks_of(page):
    text = page.read_text()
    fences = re.finditer(r"^([ >]*)(`{3,}|~{3,})(\w*)[^\n]*\n(.*?)^\1\2$", text, re.MULTILINE | re.DOTALL)
    return [
        Block(page.name, text.count("\n", 0, fence.start()) + 1, fence[3], re.sub(f"(?m)^{fence[1]}", "", fence[4]))
        for fence in fences
    ]


BLOCKS = [block for page in PAGES for block in blocks_of(page)]
PRINTS = {
    block: after
    for block, after in itertools.pairwise(BLOCKS)
    if after.language in ("text", "json") and after.page == block.page and not block.entry(EXCUSED)
}
LOGGED = [block for block in BLOCKS if block.language == "log"]
RUN = [block for block in BLOCKS if not block.entry(EXCUSED) and block not in [*PRINTS.values(), *LOGGED]]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """That of a user with three voices and a player, whose `workerpool` does not compile."""
    home, path = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("bin")
    (voices := home / "workerpool" / "voices").mkdir(parents=True)
    for tone in "abc":
        (voices / f"{NAMES[tone]}.wav").write_bytes(sound_file(voice_sample(TONES[tone], seconds=1.5)))
    programs = {"workerpool": f'exec {shlex.quote(sys.executable)} -m workerpool "$@"'}
    for name, command in (programs | dict.fromkeys(["aplay", "ffplay"], "cat > played.wav")).items():
        (path / name).write_text(f"#!/bin/sh\n{command}\n")
        (path / name).chmod(0o755)
    return {
        "PATH": f"{path}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(Path(cli.__file__).parents[2]),
        "XDG_DATA_HOME": str(home),
        "CURL_HOME": str(home),
        "TORCH_COMPILE_DISABLE": "1",
        "HF_HUB_OFFLINE": "1",
        "no_proxy": "127.0.0.1",
    }


@pytest.fixture(scope="module")
def server(environment):
    with Daemon(env=environment) as running:
        # An HTTP error fails curl, and it can reach nothing but this server.
        Path(environment["CURL_HOME"], ".curlrc").write_text(f'fail\nconnect-to = "::127.0.0.1:{running.port}"\n')
        yield running


@pytest.fixture
def folder(tmp_path):
    """Where an example runs. A folder with the default model's name stands in for the download."""
    (model := tmp_path / Settings().model).parent.mkdir()
    model.symlink_to(READBACK)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "ann.m4a").write_bytes(recording(voice_sample(TONES["d"]), RATE, "ipod", "aac"))
    return tmp_path


def run(block, folder, server, environment):
    programs = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}
    assert block.language in programs, "mark it sh or python, or add it to EXCUSED"
    assert not UNSAFE.search(OUR_ADDRESS.sub("OURS", block.code)), "a test must not run this; add it to EXCUSED"
    with subprocess.Popen(
        [*programs[block.language], OUR_ADDRESS.sub(f"127.0.0.1:{server.port}", block.code)],
        cwd=folder,
        env=os.environ | environment | {"WORKERPOOL_URL": server.url, "WORKERPOOL_PORT": "0"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            printed, _ = process.communicate(timeout=300)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0
    return printed


def spoken(file):
    data = file.read_bytes()
    runs = heard(sound_file(memoryview(data).cast("h")) if file.suffix == ".pcm" else data)
    return [(NAMES.get(tone, tone), text) for tone, text in runs]


def without_figures(text):
    return re.sub(r"\b[0-9a-f]{16}\b|\d+", "#", text).strip()


def shape(value):
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    return [shape(item) for item in value] if isinstance(value, list) else type(value)


@pytest.mark.parametrize("block", RUN, ids=str)
def test_an_example_runs_as_written(block, folder, server, environment):
    given = set(folder.iterdir())
    printed = run(block, folder, server, environment)
    made = set(folder.iterdir()) - given
    assert printed or made, "it does nothing"
    assert {folder / name for name in re.findall(r"--(?:out|report|subtitles) (\S+)", block.code)} <= made
    assert {file.name: spoken(file) for file in made if file.suffix in AUDIO} == (block.entry(SAYS) or {})
    if (stated := PRINTS.get(block)) and stated.language == "json":
        assert shape(json.loads(printed)) == shape(json.loads(stated.code))
    elif stated:
        assert without_figures(printed) == without_figures(stated.code)


@pytest.mark.parametrize("block", LOGGED, ids=str)
def test_a_log_line_has_the_stated_form(block, server):
    request = server.tts("Hi.").headers["X-Request-Id"]
    [line] = until(lambda: [line for line in server.log.splitlines() if request in line])
    assert without_figures(line) == without_figures(block.code)


COMMANDS_NOT_RUN = [
    pytest.param(shlex.split(arguments, comments=True), id=f"{block}-{number}")
    for block in BLOCKS
    if block.entry(EXCUSED) and block.language == "sh"
    for number, arguments in enumerate(
        re.findall(r"(?m)(?:^|\|) *(?:\w+=\S+ +)*workerpool\b([^|>\n]*)", block.code.replace("\\\n", " "))
    )
]


@pytest.mark.parametrize("arguments", COMMANDS_NOT_RUN)
def test_a_command_that_cannot_run_here_is_well_formed(arguments, monkeypatch):
    parsed = []
    for name in cli.COMMANDS:
        monkeypatch.setattr(importlib.import_module(f"workerpool.cli.{name}"), "run", parsed.append)
    cli.main(arguments)
    [flags] = parsed
    for struct in Settings, HttpSettings:
        settings_from(flags, struct)


def test_every_fence_is_found():
    assert sum(len(re.findall(r"```+|~~~+", page.read_text())) for page in PAGES) == 2 * len(BLOCKS)


def test_each_name_stands_for_one_block():
    assert [name for name in [*EXCUSED, *SAYS] if sum(block.is_named(*name) for block in BLOCKS) != 1] == []
