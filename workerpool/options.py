"""The options of one request. Every route and the Python API validate through here."""

import difflib
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from workerpool.audio.names import canonical, split_names
from workerpool.errors import InvalidRequest, TooLarge
from workerpool.settings import CfgScale, Solver, Steps, doc
from workerpool.units import MAX_SECONDS

MAX_TEXT_BYTES = 2**20
SEEDS = 2**32

MaxSeconds = Annotated[float, Meta(ge=0.134, le=MAX_SECONDS)]  # From one frame.
Listed = Callable[[], Collection[str]]  # Gives the names in the voice library.


class Options(msgspec.Struct, frozen=True, kw_only=True):
    text: Annotated[str, doc("Plain text, or a script with `Speaker N:` labels.")]
    voice: Annotated[
        str | list[str] | dict[str, str] | None,
        doc("A name, a list (JSON or comma-separated), or an object from label to voice."),
    ] = None
    seed: Annotated[int, Meta(ge=-1, le=SEEDS - 1), doc("Fixes the request's noise; -1 draws one.")] = 42
    cfg_scale: Annotated[CfgScale | None, doc("Guidance scale. Default: the server's.")] = None
    ddpm_steps: Annotated[Steps | None, doc("Diffusion steps a frame. Default: the server's.")] = None
    solver: Annotated[Solver, doc("`sde` is the stochastic solver of upstream's demos.")] = "ode"
    lora: Annotated[str | None, doc("An adapter that the server loaded with `--lora`. Default: the base model.")] = None
    priority: Annotated[
        Literal["live", "batch"] | None,
        doc("`live` is held in real time or refused; `batch` gives way. Default: by how the audio is read."),
    ] = None
    format: Annotated[Literal["wav", "pcm", "mp3", "opus", "aac", "flac", "mulaw", "alaw"], doc("Audio format.")] = (
        "wav"
    )
    sample_rate: Annotated[
        Annotated[int, Meta(ge=8000, le=48000)] | None, doc("In Hz. Default: 24000, or 8000 for mulaw and alaw.")
    ] = None
    stream: Annotated[bool, doc("Send audio as it is made.")] = False
    speed: Annotated[float, Meta(ge=0.25, le=4), doc("Tempo, with the pitch kept.")] = 1.0
    max_seconds: Annotated[
        MaxSeconds | None,
        doc("Stop after this much audio, before `speed` applies. Default: a guard worked out from the text."),
    ] = None
    normalize: Annotated[bool, doc("False hands each turn to the model exactly as typed.")] = True
    lexicon: Annotated[
        dict[str, str] | None, doc("An object from whole words to how they are said. It adds to the server's.")
    ] = None
    n: Annotated[int, Meta(ge=1, le=8), doc("Takes, with seeds counting up from `seed`.")] = 1
    response: Annotated[Literal["audio", "json"], doc("`json` gives base64 takes with segment times.")] = "audio"

    @classmethod
    def checked(cls, values: Mapping[str, Any], listed: Listed = tuple) -> Self:
        """Build from JSON values or from the strings of a query or form. A null is the default."""
        for name in values:
            if name not in cls.__struct_fields__:
                nearest = difflib.get_close_matches(name[:50], cls.__struct_fields__, n=1, cutoff=0)[0]
                raise InvalidRequest(f"Unknown option {name[:50]!r}. Did you mean {nearest!r}?", param=name[:50])
        given = {name: value for name, value in values.items() if value is not None}
        if "text" not in given:
            raise InvalidRequest("Give the text to speak.", param="text")
        if isinstance(given.get("voice"), str):
            given["voice"] = _voice_from_string(given["voice"], listed)
        if isinstance(given.get("lexicon"), str):
            given["lexicon"] = _lexicon_from_string(given["lexicon"])
        try:
            return msgspec.convert(given, cls, strict=False)
        except msgspec.ValidationError as error:
            problem, _, path = str(error).rpartition(" - at ")
            name = next((name for name in sorted(given, key=len, reverse=True) if f"`$.{name}" in path), "text")
            raise InvalidRequest(f"Bad value for {name}: {problem[:200]}.", param=name) from None
        except UnicodeEncodeError:
            raise InvalidRequest("An option holds an unpaired surrogate; send valid Unicode.") from None

    @property
    def voice_names(self) -> set[str]:
        """Every voice that it names, whether or not its speaker has a line."""
        if isinstance(self.voice, str):
            return {self.voice}
        return set(self.voice.values() if isinstance(self.voice, dict) else self.voice or ())

    def __post_init__(self) -> None:
        try:
            size = len(self.text.encode())
        except UnicodeEncodeError:
            raise InvalidRequest("The text holds an unpaired surrogate; send valid Unicode.", param="text") from None
        if size > MAX_TEXT_BYTES:
            raise TooLarge(f"The text is {size:,} bytes; split it into parts of at most 1 MiB.", param="text")
        if self.n > 1 and self.response != "json":
            raise InvalidRequest("Several takes need response=json.", param="n")
        if self.stream and self.response == "json":
            raise InvalidRequest("A JSON reply cannot be streamed; drop stream or response.", param="stream")


def _voice_from_string(voice: str, listed: Listed) -> object:
    """A file's name can hold a comma or start with a bracket, and it works as it is listed."""
    voice = voice.strip()
    if voice.startswith(("[", "{")):
        try:
            return msgspec.json.decode(voice)
        except (msgspec.DecodeError, RecursionError, UnicodeEncodeError) as error:
            known = listed()
            if canonical(split_names(voice, known)[0]) not in known:
                raise InvalidRequest(f"voice starts like JSON but is not: {error}.", param="voice") from None
    return split_names(voice, listed()) if "," in voice else voice or None


def _lexicon_from_string(lexicon: str) -> object:
    try:
        return msgspec.json.decode(lexicon) if lexicon.strip() else None
    except (msgspec.DecodeError, RecursionError, UnicodeEncodeError) as error:
        wanted = 'Give lexicon as a JSON object, such as {"SQL": "sequel"}, and not as the name of a file'
        raise InvalidRequest(f"{wanted}: {error}.", param="lexicon") from None
