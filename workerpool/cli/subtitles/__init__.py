"""Subtitles: turns are timed by the model's own marks where those match, and then cut into cues."""

import bisect
import html
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import pysubs2
import regex

from workerpool.cli.output import Output, writing
from workerpool.cli.subtitles.layout import lay_out
from workerpool.errors import SetupError, TTSError
from workerpool.pool import Caption
from workerpool.text import Script
from workerpool.text.duration import usual_seconds

# An invisible joiner keeps text from being taken for markup. pysubs2 obeys escapes such as \n, and cannot quote them.
_VTT_MARKUP = regex.compile(r"(?<=\\)(?=[hnNp])")
# SRT has no way to quote what players take for a tag or for a cue's times.
_SRT_MARKUP = regex.compile(rf"{_VTT_MARKUP.pattern}|(?<=<)(?=[\w/])|(?<=\{{)(?=\\|\w:)|(?<=--)(?=>)")

_Line = tuple[str | None, str | None]  # Who says it, and what.


def check_name(name: str | None) -> None:
    if name is not None and Path(name).suffix.lower() not in (".srt", ".vtt"):
        raise SetupError("--subtitles: end the name in .srt or .vtt")


def write(path: Path, turns: Sequence[Caption], speed: float = 1) -> None:
    text, output = render(turns, path.suffix.lower(), speed), Output(path)
    try:
        with writing(str(path)), output.open() as file:
            file.write(text.encode())
    except TTSError:
        output.discard()
        raise
    output.commit()


def timed_turns(script: Script, captions: Sequence[Caption], *, whole: bool) -> list[Caption]:
    """Captions that have their text are kept. The turns between them share the time of those that have none."""
    lines: list[_Line] = [
        (script.speakers[turn.speaker].label, turn.text) for passage in script.passages for turn in passage.turns
    ]
    runs = [list(run) for _, run in itertools.groupby(captions, key=lambda caption: caption.text is None)]
    result: list[Caption] = []
    at = 0  # The first line that has no cue yet.
    for run, following in itertools.zip_longest(runs, runs[1:]):
        if run[0].text is not None:
            result += run
            at = _skip(run, lines, at)
        elif following:
            ends_script = whole and following is runs[-1]
            end = len(lines) - len(following) if ends_script else _find(following, lines, at + 1)
            result += _spread(lines[at:end], run)
            at = end
        else:
            result += _spread(lines[at:] if whole else _reached(lines[at:], run, result), run)
    return result


def render(turns: Sequence[Caption], extension: str, speed: float) -> str:
    named, vtt = len({turn.speaker for turn in turns}) > 1, extension == ".vtt"
    markup = _VTT_MARKUP if vtt else _SRT_MARKUP
    file = pysubs2.SSAFile()
    for turn in turns:
        speaker, words = (markup.sub("\u2060", _one_line(text)) for text in (turn.speaker, turn.text))
        for cue in _cues(turn, f"{speaker}: " if named and not vtt else "", words):
            text = cue.text or ""
            if vtt:
                text = (_voice_tag(speaker) if named else "") + html.escape(text, quote=False)
            start, end = (round(1000 * seconds / speed) for seconds in (cue.start, cue.end))
            file.append(pysubs2.SSAEvent(start, end, text.replace("\n", r"\N")))
    return file.to_string(extension.removeprefix("."), keep_ssa_tags=True)  # Or it drops any text in braces.


def _voice_tag(speaker: str) -> str:
    """Two hyphens before the tag's end would read as the arrow between a cue's times."""
    return f"<v {html.escape(speaker, quote=False).replace('--', '-&#45;')}>"


def _one_line(text: str | None) -> str:
    """A turn that is as typed may hold a blank line, which would end its cue."""
    return " ".join((text or "").split())


def _cues(turn: Caption, label: str, words: str) -> Iterator[Caption]:
    """The model marks only the end of a turn, so its cues share its time by their length. The label takes none."""
    texts = ["\n".join(lines) for lines in lay_out(label + words, len(label))]
    spoken: list[_Line] = [(turn.speaker, text if number else text[len(label) :]) for number, text in enumerate(texts)]
    for text, timed in zip(texts, _spread(spoken, [turn]), strict=True):
        yield Caption(timed.start, timed.end, turn.speaker, text)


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
