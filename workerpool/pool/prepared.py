"""The slow part of submitting, done outside any lock: parse the script, load its voices and cut it into jobs."""

import hashlib
import secrets
from dataclasses import dataclass, replace

import msgspec

from workerpool.audio import Encoding, VoiceLibrary
from workerpool.errors import STILL_LOADING, InvalidRequest, Unavailable
from workerpool.messages import USUAL_FRAMES_PER_BYTE, Capabilities, Voice
from workerpool.options import SEEDS, Options
from workerpool.pool.cutting import check_length, cut_into_jobs
from workerpool.settings import Settings
from workerpool.text import Script, parse_script
from workerpool.text.lexicon import Lexicon
from workerpool.text.script import Passage
from workerpool.units import FRAME_SECONDS


@dataclass(frozen=True)
class Prepared:
    """Options that are known to be good, and all that their takes share."""

    options: Options
    encoding: Encoding
    model: Capabilities
    weights_digest: str  # Of the checkpoint, the chosen adapter and their quantisation.
    passages: list[Passage]  # One for each job. The first may be only a pause.
    voices: list[Voice]  # `Turn.speaker` indexes these and the labels.
    labels: list[str]
    lexicon: Lexicon  # With the request's own entries. The passages have been through it.
    warnings: list[str]
    seed: int
    cfg_scale: float
    steps: int
    text_bytes: int
    speech_seconds: float  # By `budgeted_seconds`.
    pause_seconds: float

    def with_script(self, passages: list[Passage], voices: list[Voice]) -> "Prepared":
        """The same options for a script that is already parsed. Cleaning its text again could change it."""
        return replace(
            self,
            passages=cut_into_jobs(passages, voices, self.model, cut_turns=self.options.normalize),
            voices=voices,
            labels=[voice.name for voice in voices],
            text_bytes=_spoken_bytes(passages),
            speech_seconds=budgeted_seconds(_spoken_bytes(passages)),
            pause_seconds=sum(passage.pause for passage in passages),
        )


def budgeted_seconds(text_bytes: int) -> float:
    """The speech for which a worker reserves blocks. It errs on the long side, unlike `usual_seconds`."""
    return text_bytes * USUAL_FRAMES_PER_BYTE * FRAME_SECONDS


def read_script(options: Options, lexicon: Lexicon, model: Capabilities | None) -> Script:
    """Labels are found before the lexicon applies, so it cannot change who speaks."""
    split_turns = model is None or model.speakers > 1  # With one speaker, a job is one whole turn.
    script = parse_script(options.text, options.voice, normalize=options.normalize, split_turns=split_turns)
    return msgspec.structs.replace(script, passages=lexicon.respell(script.passages))


def prepare(
    options: Options, library: VoiceLibrary, lexicon: Lexicon, model: Capabilities | None, settings: Settings
) -> Prepared:
    encoding = Encoding(options.format, options.sample_rate, options.speed)
    lexicon = lexicon.with_entries(options.lexicon)
    script = read_script(options, lexicon, model)
    if model is None:  # The model decides which kind of voice to load.
        raise Unavailable(STILL_LOADING)
    weights = model.digest, _adapter_digest(options.lora, model), settings.quantize
    for name in options.voice_names:  # A misspelt name is refused even if its speaker has no line.
        library.get(name)
    voices = library.cast([speaker.voice for speaker in script.speakers])
    passages = cut_into_jobs(script.passages, voices, model, cut_turns=options.normalize)
    if options.max_seconds is None:
        check_length(passages, model)
    return Prepared(
        options=options,
        encoding=encoding,
        model=model,
        weights_digest=hashlib.sha256(" ".join(weights).encode()).hexdigest(),
        passages=passages,
        voices=voices,
        labels=[speaker.label for speaker in script.speakers],
        lexicon=lexicon,
        warnings=script.warnings,
        seed=secrets.randbelow(SEEDS) if options.seed < 0 else options.seed,
        cfg_scale=next(
            scale for scale in (options.cfg_scale, settings.cfg_scale, model.cfg_scale) if scale is not None
        ),
        steps=options.ddpm_steps or settings.ddpm_steps or model.steps,
        text_bytes=len(options.text.encode()),
        speech_seconds=budgeted_seconds(_spoken_bytes(passages)),
        pause_seconds=sum(passage.pause for passage in passages),
    )


def _adapter_digest(name: str | None, model: Capabilities) -> str:
    """Empty for the base model, which is also what a form's blank field asks for."""
    if not name:
        return ""
    if name not in model.adapters:
        known = f"The adapters are {', '.join(model.adapters)}." if model.adapters else "This server has no adapters."
        raise InvalidRequest(f"Unknown lora {name[:70]!r}. {known} Leave lora out for the base model.", param="lora")
    return model.adapter_digests[model.adapters.index(name)]


def _spoken_bytes(passages: list[Passage]) -> int:
    return sum(len(turn.text.encode()) for passage in passages for turn in passage.turns)
