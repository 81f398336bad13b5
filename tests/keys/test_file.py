import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workerpool.errors import SetupError
from workerpool.keys.file import Entry, Terms, parse_keys, read_keys

SECRET = "s3cr3t-Zq9"
GOOD = f'[ann]\nkey = "{SECRET}"\n'


def test_limits_and_rights_are_off_unless_given():
    text = GOOD + '["bob@example.com"]\nkey = "b"\nconcurrent_requests = 2\nadmin = true\n'
    assert parse_keys(text.encode() + b"[wyoming]\ncharacters_per_minute = 1_000") == [
        Entry("ann", SECRET, Terms()),
        Entry("bob@example.com", "b", Terms(concurrent_requests=2, admin=True)),
        Entry("wyoming", None, Terms(characters_per_minute=1000)),
    ]
    assert not (Terms().admin or Terms().change_voices)


def test_a_file_from_notepad_reads_the_same():
    assert parse_keys(GOOD.replace("\n", "\r\n").encode("utf-8-sig")) == parse_keys(GOOD.encode())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no keys"),
        ("[wyoming]", "no keys"),
        (f"{SECRET}\n", "line 1"),
        (f"[ann]\nkey = {SECRET}\n", "line 2"),
        (f"[ann]\nkey = “{SECRET}”\n", "line 2"),
        (f"[{SECRET}]\n[{SECRET}]\n", "repeats a name"),
        (f'ann = "{SECRET}"', "outside a table"),
        (f"[{SECRET}]", "table 1: it needs a key"),
        (f'[ann]\nkey = "{SECRET} "', "without spaces"),
        ("[ann]\nkey = 1234", "in quotes"),
        (f'[ann]\n{SECRET} = "key"', "a field other than"),
        (f'[ann.lee]\nkey = "{SECRET}"', "with a dot in quotes"),
        (f'["a\\nb"]\nkey = "{SECRET}"', "a name has"),
        (f'[{SECRET}]\nkey = "{SECRET}"', "also a name"),
        (GOOD + GOOD.replace("ann", "bob"), "tables 1 and 2"),
        (GOOD + 'admin = "false"', "admin takes true or false"),
        (GOOD + "concurrent_requests = 0", "concurrent_requests takes a whole number"),
        (GOOD + f'characters_per_minute = "{SECRET}"', "characters_per_minute takes"),
        (GOOD + "characters_per_minute = " + "9" * 400, "characters_per_minute takes"),
        (GOOD.replace("ann", "wyoming"), "only the limits"),
        pytest.param(GOOD.encode("utf-16"), "UTF-8", id="utf-16"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param(GOOD + "#" * 2**20, "over 1 MiB", id="large"),
    ],
)
def test_a_mistake_is_named_and_no_key_is(text, cause):
    with pytest.raises(SetupError, match=cause) as refusal:
        parse_keys(text if isinstance(text, bytes) else text.encode())
    assert SECRET not in refusal.value.message


def test_a_key_given_in_place_of_the_file_is_not_printed():
    with pytest.raises(SetupError, match="A single key is --api_key") as refusal:
        read_keys(SECRET)
    assert SECRET not in refusal.value.message


WORDS = st.sampled_from(["key", "admin", "change_voices", "concurrent_requests", "characters_per_minute", SECRET, "a"])
VALUES = st.sampled_from(
    [f'"{SECRET}"', SECRET, '"b"', '""', "true", "3", "-1", "1.5", "nan", "[]", "{}", "2026-01-01"]
)
LINES = st.one_of(
    st.builds("[{}]".format, WORDS | st.just("wyoming")),
    st.builds("[[{}.{}]]".format, WORDS, WORDS),
    st.builds("{} = {}".format, WORDS, VALUES),
    st.just(GOOD),
    st.text(max_size=5),
)


@settings(max_examples=500, derandomize=True, database=None, deadline=None)
@given(st.lists(LINES, max_size=5).map(lambda lines: "\n".join(lines).encode()) | st.binary(max_size=30))
def test_any_file_gives_distinct_keys_or_one_line_without_a_key(data):
    try:
        keys = [entry.key for entry in parse_keys(data) if entry.name != "wyoming"]
    except SetupError as error:
        message = error.message
    else:
        assert all(keys)
        assert len(set(keys)) == len(keys) > 0
        return
    assert SECRET not in message
    assert "\n" not in message
