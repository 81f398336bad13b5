"""The options that a reply is spoken with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from workerpool.pool import Prepared
from workerpool.session.service import Service, size_of
from workerpool.text import Dialogue
from workerpool.text.stream_labels import ListedNames


@dataclass(frozen=True)
class Config:
    """Options that have been checked."""

    values: dict[str, Any]
    template: Prepared  # These options, prepared for a text of one word.
    size: int  # Roughly the options' characters.
    incremental: bool  # It was asked for, and the model can do it.
    fills_silence: bool  # A piece with nothing to say is a moment of silence, for clients that need audio for each.
    names: ListedNames  # Filled in by the replies, and kept until `voice` changes.

    def new_dialogue(self, service: Service) -> Dialogue:
        def spare_voice(taken: list[str]) -> str:
            return service.pool.library.cast([*taken, None])[-1].name

        return Dialogue(self.template.options.voice, spare_voice, self.names)


async def read_config(
    service: Service,
    options: Mapping[str, Any],
    *,
    incremental: bool = False,
    fills_silence: bool = False,
    last: Config | None = None,
) -> Config:
    """`options` are those of `Options`; a text is ignored. `last` is the config that this one replaces."""
    values = {"format": "pcm", **options, "stream": True}
    values.pop("text", None)
    template, size = await service.template(values), size_of(values)
    values.pop("lexicon", None)  # The template has it, built once for all the sentences.
    values["seed"] = template.seed  # A drawn seed holds until the next config.
    names = last.names if last and last.template.options.voice == template.options.voice else ListedNames()
    return Config(values, template, size, incremental and template.model.takes_pieces, fills_silence, names)
