"""Whatever a socket is sent, it meets no fault of its own, it answers, and it leaves nothing running."""

import contextlib
import json
import logging
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from wyoming.event import read_event

from tests.http.socket_client import CANCEL, CLOSE, COMMIT, DONE, Client, config, events, text
from tests.http.stage import Stage
from tests.pool.puppets import ONE_SPEAKER
from tests.session.clients import create, realtime, update
from tests.support import free_port, until

fuzz = settings(max_examples=120, derandomize=True, deadline=None)

characters = st.text(st.characters(exclude_categories=()) | st.sampled_from('a1 .\n:[]{}<$|"\0'), max_size=8)
pieces = st.sampled_from(["Hi. ", "Go.", "3.", "😀", "\nSpeaker 2:", "[pause 0.1s]", "[pause 99s]", "\ud83d", " "])
texts = st.lists(pieces | characters, max_size=3).map("".join)
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | characters,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["id", "name", "type"]), inner),
    max_leaves=3,
)
voices = st.sampled_from([None, "ivy", "marin", "ivy,oak"])


@st.composite
def damaged(draw, value):
    """The message with one value, at any depth, replaced."""
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 4)) == 4:
        return draw(anything)
    copy = value.copy()
    at = draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    copy[at] = draw(damaged(copy[at]))
    return copy


def conversations(good):
    return st.lists(st.one_of(good, good, good.flatmap(damaged)), max_size=7)


@pytest.fixture(scope="module")
def stage():
    faults = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = faults.append
    logging.getLogger().addHandler(handler)
    with Stage(prompted=False, capabilities=ONE_SPEAKER, wyoming_port=(port := free_port())) as running:
        running.wyoming, running.faults = port, faults
        yield running
    logging.getLogger().removeHandler(handler)


def check_clean(stage, answers):
    assert "internal_error" not in repr(answers)
    until(lambda: not stage.pool.requests())
    assert stage.faults == []


def send(client, messages):
    with contextlib.suppress(ConnectionError):  # A refusal has closed it.
        client.send(*map(json.dumps, messages))


@fuzz
@given(
    st.booleans(),
    conversations(
        st.one_of(
            st.builds(text, texts),
            st.sampled_from([COMMIT, CANCEL, DONE, CLOSE]),
            st.builds(config, voice=voices, incremental=st.booleans(), speed=st.floats(0.25, 4)),
        )
    ),
)
def test_our_socket(stage, incremental, messages):
    with Client(stage) as client:
        send(client, [config(incremental=incremental), *messages, CLOSE])
        items = list(client)
    assert items[-1]["type"] in ("session.done", "error")
    check_clean(stage, events(items, "error"))


@fuzz
@given(
    conversations(
        st.one_of(
            st.builds(create, texts, voices),
            st.builds(update, voice=voices, speed=st.floats(0.25, 4)),
            st.sampled_from([{"type": "response.cancel"}, {"type": "response.cancel", "response_id": "x"}]),
        )
    )
)
def test_realtime_ends_each_response_once(stage, messages):
    items = []
    with realtime(stage) as client:
        send(client, [*messages, create("Last.", context="last")])
        for item in client:
            items.append(item)
            if item["type"] == "response.done" and item["response"]["metadata"] == {"context_id": "last"}:
                created, done = (events(items, f"response.{kind}") for kind in ("created", "done"))
                assert sorted(each["response"]["id"] for each in created) == sorted(e["response"]["id"] for e in done)
                break
        else:
            assert items[-1]["type"] == "error"
    check_clean(stage, items)


def event(kind, **data):
    return {"type": kind, "data": data, "data_length": 0, "payload_length": 0}


@fuzz
@given(
    conversations(
        st.one_of(
            st.builds(event, st.just("synthesize"), text=texts, voice=st.fixed_dictionaries({"name": voices})),
            st.builds(event, st.sampled_from(["synthesize-chunk", "ping"]), text=texts),
            st.builds(event, st.sampled_from(["synthesize-start", "synthesize-stop", "describe"])),
        )
    ),
    st.binary(max_size=8),
)
def test_wyoming(stage, messages, noise):
    lines = b"".join(json.dumps(message).encode() + b"\n" for message in messages)
    with socket.create_connection(("127.0.0.1", stage.wyoming), timeout=60) as raw, raw.makefile("rb") as answers:
        raw.sendall(lines + b'{"type": "ping", "data": {"text": "last"}}\n')
        # An event that announces more bytes than come is owed no answer.
        lengths = [
            each.get(f"{part}_length") for each in messages if isinstance(each, dict) for part in ("data", "payload")
        ]
        seen = []
        while not any(lengths) and (answer := read_event(answers)):
            seen.append(answer)
            if answer.data.get("text") == "last":
                break
        assert any(lengths) or seen[-1].type in ("pong", "error")
        with contextlib.suppress(OSError):
            raw.sendall(noise)
            raw.shutdown(socket.SHUT_WR)
            seen.append(answers.read())
    check_clean(stage, seen)
