import itertools
import json
from pathlib import Path

import pytest

from workerpool.errors import InvalidRequest
from workerpool.text import parse_script

CASES = json.loads((Path(__file__).parents[1] / "fixtures" / "scripts.json").read_text())


def letters(text):
    return "".join(filter(str.isalnum, text))


def says(script):
    return [(script.speakers[t.speaker].voice, t.text) for passage in script.passages for t in passage.turns]


def merged(turns):
    groups = itertools.groupby(turns, key=lambda turn: turn[0])
    return [(voice, letters("".join(text for _, text in group))) for voice, group in groups]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case):
    if "status" in case:
        with pytest.raises(InvalidRequest) as refusal:
            parse_script(case["text"], case["voice"])
        assert refusal.value.status == case["status"]
        return
    script = parse_script(case["text"], case["voice"])
    assert merged(says(script)) == merged(case["says"])
    prompt = "\n".join(text for _, text in says(script))
    assert all(wanted in prompt for wanted in case.get("has", []))
    assert not any(unwanted in prompt for unwanted in case.get("never", []))
    assert sum(passage.pause for passage in script.passages) == case.get("silence", 0)
