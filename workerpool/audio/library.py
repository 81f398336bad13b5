"""Which voice a name stands for: the user's, a bundled one, or a stand-in for one of OpenAI's."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from workerpool.audio.cache import VoiceCache
from workerpool.audio.folder import VoiceFolder, check_entry
from workerpool.audio.samples import load_sample
from workerpool.errors import InvalidRequest, SetupError
from workerpool.messages import Voice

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
_MOST_LISTED = 100


class VoiceLibrary:
    """Safe from any thread, and beside other processes that share the folder."""

    def __init__(self, folder: Path, default: str | None = None) -> None:
        self._folder = VoiceFolder(folder.absolute())
        self._folder.warn_if_unreadable()
        self._cache = VoiceCache()
        self._pinned: dict[str, Voice] = {}  # A default voice from a file outside the folder.
        try:
            self.default_name = self._load_default(default) if default else next(iter(_BUNDLED))
        except InvalidRequest as error:
            raise SetupError(f"Cannot use {default!r} as the default voice. {error}", param="voice") from None
        except OSError as error:
            raise SetupError(f"Cannot read the default voice {default!r}: {error.strerror}.", param="voice") from None

    def names(self) -> list[str]:
        return sorted({*self._pinned, *self._folder.names(), *_BUNDLED})

    def names_by_preference(self) -> list[str]:
        """The default voice, the user's others, and then the bundled ones in casting order."""
        default = _ALIASES[self.default_name] if self._is_bundled(self.default_name) else self.default_name
        return list(dict.fromkeys([default, *sorted(self._folder.names()), *_BUNDLED]))

    def get(self, name: str) -> Voice:
        if name in self._pinned:
            return self._pinned[name]
        while files := self._folder.files(name):
            try:
                return self._cache.get(files[0])
            except FileNotFoundError:
                continue  # Replaced or removed since the listing.
            except (InvalidRequest, OSError) as error:
                cause = f"Its file cannot be read: {error.strerror}." if isinstance(error, OSError) else error
                raise InvalidRequest(f"The voice {name!r} is unusable. {cause}", param="voice") from None
        if name not in _ALIASES:
            raise self._unknown(name, param="voice")
        return self._bundled(_ALIASES[name])

    def cast(self, names: Sequence[str | None]) -> list[Voice]:
        """A voice for each speaker. With no name at all, the first has the default. Other gaps get bundled ones."""
        if names and all(name is None for name in names):
            names = [self.default_name, *names[1:]]
        named = {name: self.get(name) for name in names if name is not None}
        spares = self._spares(taken={voice.digest for voice in named.values()})
        return [next(spares) if name is None else named[name] for name in names]

    def add(self, name: str, data: bytes, consent: str) -> None:
        check_entry(name, consent)
        if name in self._pinned:
            raise InvalidRequest(f"{name!r} is the server's --voice file; choose another name.", param="name")
        self._folder.write(name, load_sample(data), consent)

    def remove(self, name: str) -> None:
        if self._is_bundled(name):
            raise InvalidRequest(f"{name!r} is a bundled voice, and cannot be removed.", param="name")
        if name in self._pinned or (name == self.default_name and name not in _ALIASES):
            raise InvalidRequest(f"{name!r} is the default voice; start with another --voice first.", param="name")
        if not self._folder.files(name):
            raise self._unknown(name, param="name")
        self._folder.delete(name)

    def _is_bundled(self, name: str) -> bool:
        return name in _ALIASES and name not in self._pinned and not self._folder.files(name)

    def _bundled(self, name: str) -> Voice:
        return self._cache.get(BUNDLED_FOLDER / f"{name}.wav", bundled=True)

    def _spares(self, taken: set[str]) -> Iterator[Voice]:
        for voice in map(self._bundled, _BUNDLED):
            if voice.digest not in taken:
                taken.add(voice.digest)
                yield voice
        raise InvalidRequest("There are more speakers than spare voices; name a voice for each.", param="voice")

    def _load_default(self, default: str) -> str:
        file = Path(os.path.expanduser(default)).absolute()  # noqa: PTH111 (never raises)
        if default in _ALIASES or self._folder.files(default) or not file.exists():
            self.get(default)
            return default
        voice = self._cache.get(file)
        if not any(file.samefile(own) for own in self._folder.files(voice.name)[:1]):
            self._pinned[voice.name] = voice
        return voice.name

    def _unknown(self, name: str, param: str) -> InvalidRequest:
        names = self.names()
        more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
        return InvalidRequest(
            f"Unknown voice {name[:70]!r}. The voices are {', '.join(names[:_MOST_LISTED])}{more}.", param=param
        )
