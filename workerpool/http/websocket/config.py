"""The options that a `session.config` sets for the replies after it."""

from dataclasses import dataclass
from typing import Any

from workerpool.errors import InvalidRequest
from workerpool.http.front import Front
from workerpool.http.openai import in_their_names, options_of
from workerpool.pool import Prepared
from workerpool.text import Dialogue


@dataclass(frozen=True)
class Config:
    """Known to be good."""

    values: dict[str, Any]
    template: Prepared  # These options, prepared for a text of one word.
    incremental: bool  # It was asked for, and the model can do it.
    traceparent: str | None

    def new_dialogue(self, front: Front) -> Dialogue:
        return Dialogue(self.template.options.voice, lambda taken: front.pool.library.cast([*taken, None])[-1].name)


async def read_config(front: Front, message: dict[str, Any], traceparent: str | None) -> Config:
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
    # A drawn seed holds until the next config.
    return Config(
        values | {"seed": template.seed}, template, bool(incremental) and template.model.takes_pieces, traceparent
    )
