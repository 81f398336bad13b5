"""Cuts a script into passages that each fit one job. The front has no tokenizer, so it counts a token for each byte."""

import bisect
import unicodedata
from collections.abc import Iterator, Sequence

import regex

from workerpool.errors import InvalidRequest
from workerpool.messages import SPARE_FRAMES, Capabilities, Turn, Voice
from workerpool.text.breaks import last_lesser_break, sentence_ends
from workerpool.text.lexicon import part_of
from workerpool.text.script import Passage

# A turn that has filled this much of its job is cut at the next end of a sentence.
NEARLY_FULL = 0.75

_NEXT_WORD = regex.compile(r" ?\S*?[\p{L}\p{N}]")


def cut_into_jobs(
    passages: Sequence[Passage], voices: Sequence[Voice], model: Capabilities, *, cut_turns: bool
) -> list[Passage]:
    """A passage for each job. One that has only a pause stays as it is."""
    result: list[Passage] = []
    for passage in passages:
        if not passage.turns:
            jobs: list[list[Turn]] = [[]]
        elif model.speakers > 1:
            jobs = list(_pack(passage.turns, voices, model))
        else:
            turns = passage.turns
            if cut_turns:
                turns = [piece for turn in turns for piece in _cut(turn, voices[turn.speaker], model)]
            jobs = [[turn] for turn in turns]
        result += [*map(Passage, jobs[:-1]), Passage(jobs[-1], passage.pause)]
    return result


def check_length(passages: Sequence[Passage], model: Capabilities) -> None:
    """Refuse a turn that cannot fit however few tokens it has. The worker judges the doubtful ones exactly."""
    if any(passage.turns and model.guard_frames(passage.turns) > model.context for passage in passages):
        raise InvalidRequest(
            "One turn is too long for the model's context or the worker's memory. "
            "Split it, leave normalize on, or raise --memory_per_worker.",
            param="text",
        )


def _positions(text: str, model: Capabilities) -> int:
    """The most positions that a turn can take, with its frames."""
    return len(unicodedata.normalize("NFC", text).encode()) + model.turn_positions + model.turn_frames(text)


def _pack(turns: list[Turn], voices: Sequence[Voice], model: Capabilities) -> Iterator[list[Turn]]:
    """As many turns in each job as fit, and at least one."""
    job: list[Turn] = []
    speakers: set[int] = set()
    used = SPARE_FRAMES
    for turn in turns:
        needed = _positions(turn.text, model)
        speakers.add(turn.speaker)
        total = used + needed + sum(voices[speaker].positions for speaker in speakers)
        if job and (total > model.context or len(speakers) > model.speakers):
            yield job
            job, speakers, used = [], {turn.speaker}, SPARE_FRAMES
        job.append(turn)
        used += needed
    yield job


def _cut(turn: Turn, voice: Voice, model: Capabilities) -> Iterator[Turn]:
    """Each cut depends only on the text before it and the word after it.

    So words that arrive later never move a cut back into text that a worker already has.
    """
    text, budget = turn.text, model.context - voice.positions - SPARE_FRAMES
    if _positions(text[:1], model) > NEARLY_FULL * budget:  # The voice leaves no positions, so cutting cannot help.
        yield turn
        return
    start = 0
    while start < len(text):
        # A character takes at least one position, so twice the budget reaches well past any cut.
        end = start + _first_job_length(text[start : start + 2 * budget], budget, model)
        yield part_of(turn, start, end)
        start = end + text.startswith(" ", end)


def _first_job_length(text: str, budget: int, model: Capabilities) -> int:
    if _positions(text, model) <= NEARLY_FULL * budget:
        return len(text)

    def characters_within(positions: float) -> int:
        lengths = range(1, min(len(text), budget) + 1)
        return bisect.bisect(lengths, positions, key=lambda length: _positions(text[:length], model))

    least, most = max(1, characters_within(NEARLY_FULL * budget)), max(1, characters_within(budget))
    for end in sentence_ends(text, least):
        if end > most:
            break
        if _NEXT_WORD.match(text, end):  # A job must not be left with only punctuation to say.
            return end
    if most == len(text):
        return most
    space = text.rfind(" ", 1, most + 1)
    return space if space > 0 else last_lesser_break(text[: most + 1])
