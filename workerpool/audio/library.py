"""Which voice a name stands for, on the model that runs: the user's, a built-in one, or a stand-in for OpenAI's."""

import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from workerpool.audio import official
from workerpool.audio.cache import VoiceCache
from workerpool.audio.folder import KINDS, Kind, VoiceFolder, check_entry, name_taken, wav_of
from workerpool.audio.names import canonical
from workerpool.audio.prompts import check_fit, load_prompt
from workerpool.audio.samples import load_sample
from workerpool.audio.staging import sweep
from workerpool.audio.torch_file import is_torch_file
from workerpool.errors import STILL_LOADING, InvalidRequest, SetupError, Unavailable
from workerpool.messages import Capabilities, Voice

log = logging.getLogger("workerpool")

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
BUNDLED_FOLDER = _PACKAGE / "voices" if (_PACKAGE / "voices").is_dir() else _PACKAGE.parent / "voices"
# In casting order, each with the names from OpenAI's API that it answers to.
_BUNDLED = {
    "hazel": ("alloy", "coral", "marin", "nova"),
    "rowan": ("ash", "cedar", "echo", "onyx"),
    "ivy": ("sage", "shimmer"),
    "oak": ("ballad", "fable", "verse"),
}
_ALIASES = {alias: name for name, aliases in _BUNDLED.items() for alias in (name, *aliases)}
# The official voice for each bundled one, in casting order.
_OFFICIAL = {"rowan": "en-Carter_man", "hazel": "en-Emma_woman", "oak": "en-Davis_man", "ivy": "en-Grace_woman"}
_OFFICIAL_DEFAULT = _OFFICIAL["rowan"]
_RANDOM_VOICE = "noise"  # The own voice of `--model random-realtime`.
_MOST_LISTED = 100
NO_VOICE = Voice("none", digest="none", data=b"", positions=0)  # No voice prompt, as some fine-tunes are trained.


class VoiceLibrary:
    """Safe from any thread, and beside other processes that share the folder.

    Until `use` names a model, both kinds of voice count, and a name that has both stands for its recording.
    """

    def __init__(self, folder: Path, default: str | None = None) -> None:
        self._path = folder.absolute()
        self._folders = {kind: VoiceFolder(self._path, kind) for kind in KINDS}
        self._folders["recording"].warn_if_unreadable()
        sweep(self._path)
        self._cache = VoiceCache()
        self._official = official.OfficialVoices()
        self._model: Capabilities | None = None
        self._told_of_stand_in = False
        self._pinned: dict[tuple[str, Kind], Voice] = {}  # A default voice from a file outside the folder.
        self._default_files: dict[Kind, Voice | InvalidRequest] = {}  # Read now, so that `use` reads nothing.
        self.default_name: str | None = None  # None leaves the choice to the model.
        try:
            if default:
                self.default_name = self._load_default(default)
        except InvalidRequest as error:
            raise _bad_default(default, error) from None
        except OSError as error:
            raise SetupError(f"Cannot read the default voice {default!r}: {error.strerror}.", param="voice") from None

    def use(self, model: Capabilities) -> None:
        """Give only this model's voices from now on. Raises SetupError if the default voice does not suit it."""
        self._model = model
        if self.default_name is None:
            return
        [kind] = self._kinds
        try:
            if isinstance(found := self._default_files.get(kind), InvalidRequest):
                raise found
            if found:
                self._check(found, kind)
            elif self.default_name == NO_VOICE.name:
                self._no_voice()
            else:
                self._check_built_in(self.default_name, has_other_kind=bool(self._default_files))
        except InvalidRequest as error:
            raise _bad_default(self.default_name, error) from None

    def names(self, kind: Kind | None = None) -> list[str]:
        """`kind` narrows the list while no model is known."""
        if kind is None:
            return sorted(self.names_by_preference())
        return sorted({*self._folders[kind].names(), *(official.BLOB_IDS if kind == "prompt" else _BUNDLED)})

    def own_names(self) -> list[str]:
        """The user's voices that this model can use."""
        if self._model and self._model.voices == "bundled":
            return []
        return sorted({name for kind in self._kinds for name in self._folders[kind].names()})

    def names_by_preference(self) -> list[str]:
        """The default voice, the user's others, and then the built-in ones in casting order."""
        own, built_in = self.own_names(), self._built_in_names()
        if default := self.default_name:
            first = [default if default in own or self._is_pinned(default) else self._stands_for(default)]
        else:
            first = [name for name in built_in[:1] if not self._official.has_failed(name)]
        # A model that cannot clone refuses a bundled name for which the user has a recording.
        refused = self._folders["recording"].names() if self._model and self._model.voices == "bundled" else ()
        return [name for name in dict.fromkeys([*first, *own, *built_in]) if name not in refused]

    def get(self, name: str) -> Voice:
        """It may wait for a download or a decoder: see `waiting.without_waiting`."""
        name, model, kinds = canonical(name), self._model, self._kinds
        for kind in kinds:
            if voice := self._stored(name, kind):
                self._check(voice, kind)
                return voice
        if name == NO_VOICE.name:
            return self._no_voice()
        others = [folder for kind, folder in self._folders.items() if kind not in kinds]
        try:
            self._check_built_in(name, has_other_kind=any(folder.files(name) for folder in others))
        except InvalidRequest as error:
            raise InvalidRequest(f"{error} {self._choices()}", param="voice") from None
        if model and model.voices == "prompts":
            return self._built_in_prompt(name, model)
        if name not in _ALIASES:
            raise Unavailable(STILL_LOADING)
        return self._bundled(_ALIASES[name])

    def cast(self, names: Sequence[str | None]) -> list[Voice]:
        """A voice for each speaker. With no name at all, the first has the default. Other gaps get spare ones."""
        voices = [None if name is None else self.get(name) for name in names]
        if voices and not any(voices):
            voices[0] = self._default()
        if NO_VOICE in voices:
            if any(voice not in (None, NO_VOICE) for voice in voices):
                raise InvalidRequest("The voice 'none' is for all speakers; give it alone.", param="voice")
            return [NO_VOICE] * len(voices)
        spares = self._spares(taken={voice.digest for voice in voices if voice})
        return [voice or next(spares) for voice in voices]

    def add(self, name: str, data: bytes, consent: str, replace: bool = True) -> str | None:
        """The content decides which kind it is. A voice of the other kind keeps that name too.

        Returns the subfolder to which the files that it displaced were moved, if there were any.
        """
        name = canonical(name)
        check_entry(name, consent)
        if not replace and (self._is_pinned(name) or self._is_built_in(name)):
            raise name_taken(name)
        if self._is_pinned(name):
            raise InvalidRequest(f"{name!r} is the server's --voice file; choose another name.", param="name")
        kind, model = _kind_of(data), self._model
        if model and (kind not in self._kinds or model.voices == "bundled"):
            raise _wrong_kind(name, model, param="audio_sample")
        if kind == "prompt":
            self._check(load_prompt(name, data), kind, param="audio_sample")
        stored = data if kind == "prompt" else wav_of(load_sample(data))
        if (version := self._folders[kind].write(name, stored, consent, replace)) is None:
            log.info("Added the voice %r", name)
            return None
        subfolder = version.relative_to(self._path).as_posix()
        log.info("Replaced the voice %r; its old files are in %r", name, subfolder)
        return subfolder

    def remove(self, name: str, kind: Kind | None = None) -> None:
        """Only one kind goes, old versions and all: the one given, the model's, or the one that the name has."""
        name = canonical(name)
        wanted = [self._folders[each] for each in ([kind] if kind else self._kinds)]
        folders = [each for each in wanted if each.files(name)] or [each for each in wanted if each.old_versions(name)]
        if self._is_pinned(name) or (folders and name == self.default_name and not self._is_built_in(name)):
            problem = f"{name!r} is the default voice; start with another --voice first."
        elif len(folders) > 1:
            problem = f"{name!r} is both a recording and a prompt; choose one with `workerpool voices remove --kind`."
        elif folders:
            versions = folders[0].delete(name)
            log.info("Removed the voice %r and its old versions (%d)", name, versions)
            return
        elif others := [each for each in KINDS if self._folders[each].files(name)]:
            problem = f"{name!r} is only a {others[0]}; remove it with `workerpool voices remove --kind {others[0]}`."
        elif self._is_built_in(name):
            problem = f"{name!r} is {'a bundled' if name in _ALIASES else 'a built-in'} voice, and cannot be removed."
        else:
            problem = f"Unknown voice {name[:70]!r}. {self._choices()}"
        raise InvalidRequest(problem, param="name")

    # The user's voices

    @property
    def _kinds(self) -> tuple[Kind, ...]:
        if self._model is None:
            return KINDS
        return ("prompt",) if self._model.voices == "prompts" else ("recording",)

    def _is_pinned(self, name: str) -> bool:
        return any((name, kind) in self._pinned for kind in KINDS)

    def _stored(self, name: str, kind: Kind) -> Voice | None:
        if pinned := self._pinned.get((name, kind)):
            return pinned
        while files := self._folders[kind].files(name):
            try:
                return self._cache.get(files[0], kind)
            except FileNotFoundError:
                continue  # Replaced or removed since the listing.
            except (InvalidRequest, OSError) as error:
                cause = f"Its file cannot be read: {error.strerror}." if isinstance(error, OSError) else error
                raise InvalidRequest(f"The voice {name!r} is unusable. {cause}", param="voice") from None
        return None

    def _check(self, voice: Voice, kind: Kind, param: str = "voice") -> None:
        if self._model and self._model.voices == "bundled":
            raise _wrong_kind(voice.name, self._model, param)
        if self._model and kind == "prompt":
            check_fit(voice, self._model, param)

    def _usable_prompts(self) -> Iterator[Voice]:
        for name in sorted(self._folders["prompt"].names()):
            try:
                yield self.get(name)
            except InvalidRequest:
                continue  # Nobody asked for it by name.

    def _load_default(self, default: str) -> str:
        file = Path(os.path.expanduser(default)).absolute()  # noqa: PTH111 (never raises)
        default = canonical(default)
        kinds = [kind for kind in KINDS if self._folders[kind].files(default)]
        if not kinds and not self._is_built_in(default) and default != NO_VOICE.name:
            if not file.exists():
                raise InvalidRequest(f"Unknown voice {default[:70]!r}. {self._choices()}")
            return self._load_default_file(file)
        for kind in kinds:
            try:
                if voice := self._stored(default, kind):
                    self._default_files[kind] = voice
            except InvalidRequest as error:
                if len(kinds) == 1:
                    raise
                self._default_files[kind] = error  # The model may want the other file.
        return default

    def _load_default_file(self, file: Path) -> str:
        with file.open("rb") as opened:
            kind = _kind_of(opened.read(16))
        voice = self._default_files[kind] = self._cache.get(file, kind)
        if not any(file.samefile(own) for own in self._folders[kind].files(voice.name)[:1]):
            self._pinned[voice.name, kind] = voice
        return voice.name

    # Built-in voices: the bundled recordings, the official prompts, or a model's own

    def _built_in_names(self) -> list[str]:
        model = self._model
        if model is None or model.voices != "prompts":
            return list(_BUNDLED)
        if model.own_voice:
            return [model.own_voice.name]
        return list(dict.fromkeys([*_OFFICIAL.values(), *official.BLOB_IDS])) if _takes_official(model) else []

    def _is_built_in(self, name: str) -> bool:
        if self._model is None:  # It may be any model's, so it must not be refused before loading.
            return name in _ALIASES or name in official.BLOB_IDS or name == _RANDOM_VOICE
        if name in official.BLOB_IDS:
            return _takes_official(self._model)
        return self._stands_for(name) in self._built_in_names()

    def _stands_for(self, name: str) -> str:
        model = self._model
        if name not in _ALIASES:
            return name
        if model is None or model.voices != "prompts":
            return _ALIASES[name]
        return model.own_voice.name if model.own_voice else _OFFICIAL[_ALIASES[name]]

    def _check_built_in(self, name: str, has_other_kind: bool) -> None:
        """For a name that has no file of the model's kind."""
        model, built_in = self._model, self._is_built_in(name)
        # The user's recording replaces a built-in voice, so a prompt of that name would be the wrong voice.
        if model and has_other_kind and (model.voices == "prompts" or not built_in or self._is_pinned(name)):
            raise _wrong_kind(name, model, param="voice")
        if built_in:
            return
        if name in _ALIASES or name in official.BLOB_IDS:
            raise InvalidRequest(f"{name!r} stands for a voice of VibeVoice-Realtime-0.5B, which is another model.")
        raise InvalidRequest(f"Unknown voice {name[:70]!r}.")

    def _no_voice(self) -> Voice:
        if self._model and self._model.voices != "recordings":
            raise InvalidRequest(f"This model cannot speak with the voice 'none'. {self._choices()}", param="voice")
        return NO_VOICE

    def _bundled(self, name: str) -> Voice:
        return self._cache.get(BUNDLED_FOLDER / f"{name}.wav", "recording", bundled=True)

    def _built_in_prompt(self, name: str, model: Capabilities) -> Voice:
        name = self._stands_for(name)
        if model.own_voice and name == model.own_voice.name:
            return model.own_voice
        voice = self._stored(name, "prompt") or self._official.get(name)
        check_fit(voice, model, "voice")
        return voice

    # Voices for speakers who name none

    def _default(self) -> Voice:
        model = self._model
        if self.default_name or model is None or model.voices != "prompts":
            return self.get(self.default_name or next(iter(_BUNDLED)))
        if model.own_voice:
            return model.own_voice
        for voice in self._unnamed_prompts([_OFFICIAL_DEFAULT], model):
            if self._official.has_failed(_OFFICIAL_DEFAULT) and voice.name != _OFFICIAL_DEFAULT:
                self._tell_of_stand_in(voice)
            return voice
        raise InvalidRequest(
            "This model has no voice. Copy a NAME.pt that was made for it into the voice folder (--voices), "
            "or add one with `workerpool voices add`.",
            param="voice",
        )

    def _spares(self, taken: set[str]) -> Iterator[Voice]:
        model = self._model
        voices: Iterator[Voice] = map(self._bundled, _BUNDLED)
        if model and model.voices == "prompts":
            if model.own_voice:
                yield from itertools.repeat(model.own_voice)
            voices = self._unnamed_prompts(list(_OFFICIAL.values()), model)
        for voice in voices:
            if voice.digest not in taken:
                taken.add(voice.digest)
                yield voice
        raise InvalidRequest("There are more speakers than spare voices; name a voice for each.", param="voice")

    def _unnamed_prompts(self, preferred: list[str], model: Capabilities) -> Iterator[Voice]:
        """The preferred official voices, and then the user's own.

        A failed download is tried again only when those run out. So a server with no network
        waits for it once, and a conversation does not change its voice when the network returns.
        """
        failed = []
        for name in preferred if _takes_official(model) else ():
            if self._official.has_failed(name) and not self._folders["prompt"].files(name):
                failed.append(name)
                continue
            try:
                yield self._built_in_prompt(name, model)
            except Unavailable:
                failed.append(name)
        yield from self._usable_prompts()
        for name in failed:
            yield self._built_in_prompt(name, model)

    def _tell_of_stand_in(self, voice: Voice) -> None:
        if not self._told_of_stand_in:
            self._told_of_stand_in = True
            log.warning("The default voice is %r, because %s cannot be downloaded", voice.name, _OFFICIAL_DEFAULT)

    def _choices(self) -> str:
        if not (names := self.names()):
            return "There are no voices yet: copy a NAME.pt for this model into the voice folder (--voices)."
        more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
        return f"The voices are {', '.join(names[:_MOST_LISTED])}{more}."


def _kind_of(data: bytes) -> Kind:
    return "prompt" if is_torch_file(data) else "recording"


def _takes_official(model: Capabilities) -> bool:
    return model.voices == "prompts" and model.prompt_shape == official.SHAPE


def _wrong_kind(name: str, model: Capabilities, param: str) -> InvalidRequest:
    messages = {
        "bundled": f"This model cannot clone the voice {name!r}. Choose a bundled voice, or serve VibeVoice.",
        "prompts": f"This model cannot clone the voice {name!r} from a recording. "
        "Give it a voice prompt (a .pt file), or serve VibeVoice-1.5B.",
        "recordings": f"The voice {name!r} is a .pt prompt, and this model takes recordings. "
        "Give it an audio file, or serve VibeVoice-Realtime.",
    }
    return InvalidRequest(messages[model.voices], param=param)


def _bad_default(default: str | None, error: InvalidRequest) -> SetupError:
    return SetupError(f"Cannot use {default!r} as the default voice. {error}", param="voice")
