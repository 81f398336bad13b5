"""The options that a `session.config` sets for the replies after it."""

from dataclasses import dataclass
from typing import Any

from workerpool.errors import InvalidRequest
from workerpool.http.front import Front
from workerpool.http.openai import in_their_names, options_of
from workerpool.pool import Prepared
from workerpool.text import Dialogue
from workerpool.text.stream_labels import ListedNames


@dataclass(frozen=True)
class Config:
    """Known to be good."""

    values: dict[str, Any]
    template: Prepared  # These options, prepared for a text of one word.
    incremental: bool  # It was asked for, and the model can do it.
    traceparent: str | None
    names: ListedNames  # Filled in by the replies, and kept until `voice` changes.

    def new_dialogue(self, front: Front) -> Dialogue:
        def spare_voice(taken: list[str]) -> str:
            return front.pool.library.cast([*taken, None])[-1].name

        return Dialogue(self.template.options.voice, spare_voice, self.names)


async def read_config(front: Front, message: dict[str, Any], traceparent: str | None, last: Config | None) -> Config:
    if not isinstance(nested := message.get("session") or {}, dict):
        raise InvalidRequest("session must be an object of options.", param="session")
    fields = message | nested
    if not isinstance(incremental := fields.get("incremental"), bool | None):
        raise InvalidRequest("Bad value for incremental: use true or false.", param="incremental")
    values = options_of(fields, "pcm") | {"stream": True}
    with in_their_names():
        # Trying the options on a word finds a mistake now, and has the voices loaded before the first text.
        template = await front.prepare(values | {"text": "Ready."})
    values.pop("lexicon", None)  # The template has it, built once for all the sentences.
    values["seed"] = template.seed  # A drawn seed holds until the next config.
    names = last.names if last and last.template.options.voice == template.options.voice else ListedNames()
    return Config(values, template, bool(incremental) and template.model.takes_pieces, traceparent, names)
