"""Subtitles: a cue for each turn, timed by the model's own marks where they match the turns."""

import bisect
import html
import itertools
from collections.abc import Iterable, Iterator, Sequence

import regex

from workerpool.pool.jobs import Caption
from workerpool.text import Script
from workerpool.text.breaks import split_turn

EXTENSIONS = (".srt", ".vtt")
LETTERS_A_SECOND = 15

_SYLLABLE = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\d]")
# SRT has no escapes. An invisible joiner keeps players from taking text for a tag or for a cue's times.
_SRT_MARKUP = regex.compile(r"(?<=<)(?=[\w/])|(?<=\{)(?=\\|\w:)|(?<=--)(?=>)")

_Line = tuple[str | None, str | None]  # Who says it, and what.


def usual_seconds(text: str) -> float:
    """Roughly how long a text takes to say."""
    return (len(text) + 1 + 2 * len(_SYLLABLE.findall(text))) / LETTERS_A_SECOND


def cues(script: Script, captions: Sequence[Caption], *, whole: bool) -> list[Caption]:
    """Captions that have their text are kept. The turns between them share the time of those that have none."""
    lines: list[_Line] = [
        (script.speakers[turn.speaker].label, turn.text) for passage in script.passages for turn in passage.turns
    ]
    runs = [list(run) for _, run in itertools.groupby(captions, key=lambda caption: caption.text is None)]
    result: list[Caption] = []
    at = 0  # The first line that has no cue yet.
    for run, following in itertools.zip_longest(runs, runs[1:]):
        if run[0].text is not None:
            result += (cue for caption in run for cue in _shortened(caption))
            at = _skip(run, lines, at)
        elif following:
            ends_script = whole and following is runs[-1]
            end = len(lines) - len(following) if ends_script else _find(following, lines, at + 1)
            result += _spread(lines[at:end], run)
            at = end
        else:
            result += _spread(lines[at:] if whole else _reached(lines[at:], run, result), run)
    return result


def render(cues: Sequence[Caption], extension: str, speed: float) -> str:
    named = len({cue.speaker for cue in cues}) > 1
    blocks = ["WEBVTT\n\n"] if extension == ".vtt" else []
    for number, cue in enumerate(cues, 1):
        times = f"{_clock(cue.start / speed)} --> {_clock(cue.end / speed)}"
        text = _one_line(cue.text)
        if extension == ".vtt":
            voice = f"<v {html.escape(cue.speaker or '', quote=False)}>" if named else ""
            blocks.append(f"{times}\n{voice}{html.escape(text, quote=False)}\n\n")
        else:
            text = _SRT_MARKUP.sub("\u2060", f"{cue.speaker}: {text}" if named else text)
            blocks.append(f"{number}\n{times.replace('.', ',')}\n{text}\n\n")
    return "".join(blocks)


def _one_line(text: str | None) -> str:
    """A turn that is as typed may hold a blank line, which would end its cue."""
    return " ".join((text or "").split())


def _shortened(caption: Caption) -> Iterable[Caption]:
    """A model with one speaker marks only the end of a whole turn, which may be minutes long."""
    pieces = list(split_turn(_one_line(caption.text)))
    return _spread([(caption.speaker, piece) for piece in pieces], [caption]) if len(pieces) > 1 else [caption]


def _skip(captions: list[Caption], lines: list[_Line], at: int) -> int:
    """The line in which the text goes on after these captions. If they end inside it, it loses what they hold."""
    letters = sum(len((caption.text or "").replace(" ", "")) for caption in captions)
    while letters and at < len(lines):
        speaker, text = lines[at][0], lines[at][1] or ""
        offsets = [offset for offset, letter in enumerate(text) if letter != " "]
        if letters < len(offsets):
            lines[at] = speaker, text[offsets[letters] :]
            break
        letters, at = letters - len(offsets), at + 1
    return at


def _find(captions: list[Caption], lines: list[_Line], start: int) -> int:
    """Where these captions' turns begin."""
    wanted = [(caption.speaker, caption.text) for caption in captions]
    places = (at for at in range(start, len(lines)) if lines[at] == wanted[0])
    return next((at for at in places if lines[at : at + len(wanted)] == wanted), start)


def _reached(lines: list[_Line], spans: list[Caption], earlier: list[Caption]) -> list[_Line]:
    """The turns that were probably begun before a limit cut the speech, at the pace of the earlier ones."""
    pace = _seconds(earlier) / sum(usual_seconds(cue.text or "") for cue in earlier) if earlier else 1
    ends = list(itertools.accumulate(pace * usual_seconds(text or "") for _, text in lines))
    return lines[: bisect.bisect_left(ends, _seconds(spans)) + 1]


def _spread(lines: list[_Line], spans: list[Caption]) -> Iterator[Caption]:
    """Share the spans' time by the length of each text. The pauses between spans count for nothing."""
    spoken = list(itertools.accumulate((span.end - span.start for span in spans), initial=0.0))
    marks = list(itertools.accumulate((usual_seconds(text or "") for _, text in lines), initial=0.0))

    def time_of(mark: float, nudge: float) -> float:
        seconds = spoken[-1] * mark / marks[-1]
        index = bisect.bisect(spoken, seconds + nudge, 1, len(spans)) - 1
        return spans[index].start + seconds - spoken[index]

    for (speaker, text), (start, end) in zip(lines, itertools.pairwise(marks), strict=True):
        # Where two turns meet at a pause, one ends before it and the other starts after it.
        yield Caption(time_of(start, 1e-6), time_of(end, -1e-6), speaker, text)


def _seconds(captions: list[Caption]) -> float:
    return sum(caption.end - caption.start for caption in captions)


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
