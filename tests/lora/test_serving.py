"""Adapters and `voice=none` as a caller meets them."""

import io
import os
import shutil
import subprocess
import sys

import msgspec
import pytest
import soundfile
from tokenizers import Tokenizer

from tests import parity
from tests.lora.saved import decibels, two_adapters
from tests.model.test_hub import FILES, REPOSITORIES, hub  # noqa: F401
from tests.support import Daemon
from tools import parity_cases
from tools.rig import Rig
from workerpool.audio import VoiceLibrary
from workerpool.errors import InvalidRequest, SetupError
from workerpool.messages import Capabilities
from workerpool.model.prompt import INSTRUCTION

REQUEST = parity_cases.options(parity_cases.CASES[1])
LONG_FORM = Capabilities(context=1000, speakers=4, voices="recordings", steps=1, cfg_scale=1)
OPEN = """
import sys
from workerpool.model.source import open_adapters, open_model
from workerpool.settings import Settings
for model, *lora in map(str.split, sys.stdin):
    try:
        settings = Settings.checked(model=model, lora=lora)
        checkpoint, _ = open_model(model, adapter_paths=settings.adapters.values())
        print(*(each.digest() for each in open_adapters(settings, checkpoint)))
    except Exception as error:
        print(error)
"""


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    return two_adapters(tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def served(lora):
    flags = [f"--lora={name}={path}" for name, path in lora.items()]
    with Daemon("--voices", parity_cases.VOICES, *flags, model=parity_cases.CHECKPOINT) as daemon:
        yield daemon


def pcm(reply):
    assert reply.status == 200, reply.body
    return soundfile.read(io.BytesIO(reply.body), dtype="int16")[0].tobytes()


def test_a_request_picks_its_adapter_and_solver(served, lora):
    rig = Rig(parity_cases.CHECKPOINT, parity_cases.VOICES, lora=lora)
    for choice in {"lora": "heavy", "solver": "sde"}, {"lora": "light"}, {"lora": ""}, {"voice": "none"}:
        reply = served.tts(**REQUEST | choice, max_seconds=0.8)
        assert decibels(rig.say(**REQUEST | choice, max_frames=6), pcm(reply)) >= 60
    assert parity.score(parity_cases.CASES[1], served.tts(**REQUEST).body) >= 60


def test_the_compatible_route_picks_one_by_model(served):
    def speak(**fields):
        return served.call(
            "/v1/audio/speech", {"input": "Hi.", "response_format": "pcm", "max_seconds": 0.5, **fields}
        ).body

    assert speak(model="light") == speak(lora="light") != speak(model="tts-1") == speak()
    assert {"light", "heavy"} < {each["id"] for each in served.call("/v1/models").json["data"]}


def test_an_unknown_adapter_is_a_400_that_lists_the_names(served, daemon):
    for server, known in (served, "The adapters are light, heavy."), (daemon, "This server has no adapters."):
        reply = server.tts("Hi.", lora="Light")
        assert (reply.status, reply.json["error"]["param"]) == (400, "lora")
        assert known in reply.json["error"]["message"]


def test_the_preview_tells_adapters_apart(served):
    previews = (served.call("/v1/audio/script", {"text": "Hi.", "lora": name}) for name in (None, "light", "heavy"))
    assert len({each.json["model"]["digest"] for each in previews}) == 3


def test_with_no_voice_the_prompt_is_upstreams_without_its_voice_section():
    rig = Rig(parity_cases.CHECKPOINT, parity_cases.VOICES)
    job = rig.job("Speaker 1: Hi.\nSpeaker 2: No.", voice="none", max_frames=4)
    lines = INSTRUCTION, " Text input:\n", " Speaker 0: Hi.\n", " Speaker 1: No.\n", " Speech output:\n"
    tokenizer = Tokenizer.from_file(str(parity_cases.CHECKPOINT / "tokenizer.json"))
    tokens = [token for line in lines for token in tokenizer.encode(line).ids]
    rig.engine.add(job)
    sequence = rig.family.sequence
    rig.family.sequence = lambda job: sequence(job, tokens)
    rig.engine.add(msgspec.structs.replace(job, id=-1, voices=[]))
    rig.finish()
    assert rig.audio[job.id] and decibels(rig.audio[-1], rig.audio[job.id]) >= 60


def test_none_is_for_every_speaker_and_gives_way_to_a_voice_of_that_name(tmp_path):
    (library := VoiceLibrary(tmp_path, "none")).use(LONG_FORM)
    for names in [None, None], [None, "none"]:
        assert [voice.positions for voice in library.cast(names)] == [0, 0]
    with pytest.raises(InvalidRequest, match="give it alone"):
        library.cast(["none", "hazel"])
    shutil.copy(next(parity_cases.VOICES.glob("*.wav")), tmp_path / "none.wav")
    assert all(voice.positions for voice in library.cast(["none", "hazel", None]))


@pytest.mark.parametrize("kind", ["prompts", "bundled"])
def test_a_model_that_needs_a_voice_refuses_none(kind, tmp_path):
    model = msgspec.structs.replace(LONG_FORM, voices=kind)
    (library := VoiceLibrary(tmp_path)).use(model)
    with pytest.raises(InvalidRequest, match="cannot speak with the voice 'none'"):
        library.get("none")
    with pytest.raises(SetupError, match="cannot speak with the voice 'none'"):
        VoiceLibrary(tmp_path, "none").use(model)


@pytest.fixture
def opened(hub):  # noqa: F811
    """Gives a line for each `MODEL NAME=PATH`. The hub's library reads its address once, so this needs a process."""
    with subprocess.Popen(
        [sys.executable, "-uc", OPEN],
        env=os.environ | hub.env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def open_each(*starts):
            print(*starts, sep="\n", file=process.stdin, flush=True)
            return [process.stdout.readline().strip() for _ in starts]

        yield open_each


def test_the_hub_gives_only_the_files_that_are_needed(hub, opened, lora, tmp_path, monkeypatch):  # noqa: F811
    files = (path for path in lora["heavy"].rglob("*") if path.is_file())
    adapter = {path.relative_to(lora["heavy"]).as_posix(): path.read_bytes() for path in files}
    quantised = FILES["config.json"].replace(b"{", b'{"quantization_config": {"quant_method": "bitsandbytes"},', 1)
    repositories = {
        "maker/adapter": adapter | {"checkpoint-9/lora/adapter_model.safetensors": b"old", "optimizer.pt": b"large"},
        "maker/gguf": {"model.gguf": b"large"},
        "maker/4bit": FILES | {"config.json": quantised},
        "maker/both": FILES | adapter,
    }
    for name, repository in repositories.items():
        monkeypatch.setitem(REPOSITORIES, name, repository)
    by_name, by_folder = (f"{parity_cases.CHECKPOINT} mine={path}" for path in ("maker/adapter", lora["heavy"]))

    *refusals, digest, wanted = opened(*repositories, by_name, by_folder)

    assert digest == wanted and len(digest) == 64
    for refusal, cause in zip(refusals, ("is a LoRA adapter", "GGUF", "bitsandbytes", "merged already"), strict=True):
        assert cause in refusal
    assert {name for name, file in hub.fetched if not file.endswith(".json")} == {"maker/adapter"}
    assert len(list(tmp_path.glob("hub/models--maker--adapter/snapshots/*/**/*.*"))) == len(adapter)

    hub.asked.clear()
    assert (opened(by_name), hub.asked) == ([digest], [])
    for head in tmp_path.glob("hub/models--maker--adapter/snapshots/*/**/diffusion_head_full.bin"):
        head.unlink()
    assert opened(by_name, "maker/both mine=maker/both") == [digest, digest]
