"""The answer to `describe`, from which Home Assistant fills its menus of languages and voices."""

from wyoming.info import Attribution, Info, TtsProgram, TtsVoice

from workerpool.errors import STILL_LOADING, Unavailable
from workerpool.messages import Capabilities
from workerpool.pool import Pool
from workerpool.version import __version__

_ATTRIBUTION = Attribution("VibeVoice", "https://github.com/microsoft/VibeVoice")
# How the official voices' names start. `in` is Indian English.
_LANGUAGES = {code: code for code in ("de", "en", "fr", "it", "nl", "pl", "pt", "zh")}
_LANGUAGES |= {"in": "en", "jp": "ja", "kr": "ko", "sp": "es"}


def info_of(pool: Pool) -> Info:
    """It reads the voice folder."""
    if (model := pool.model) is None:  # The model decides which voices there are, and a client keeps the list.
        raise Unavailable(STILL_LOADING)
    voices = [
        TtsVoice(name, _ATTRIBUTION, installed=True, description=name, version=None, languages=_languages(name, model))
        for name in pool.library.names_by_preference()
    ]
    program = TtsProgram(
        "workerpool",  # Home Assistant knows the service by this name.
        _ATTRIBUTION,
        installed=True,
        description="VibeVoice text-to-speech",
        version=__version__,
        voices=voices,
        supports_synthesize_streaming=True,
    )
    return Info(tts=[program])


def _languages(voice: str, model: Capabilities) -> list[str]:
    prefix, dash, _ = voice.partition("-")
    if dash and prefix in _LANGUAGES:
        return [_LANGUAGES[prefix]]
    return ["en", "zh"] if model.voices == "recordings" else ["en"]
