"""Pronunciations, voices' names and encodings, on every route and on real workers."""

import base64
import importlib.util
import json
import shutil
import unicodedata
from urllib.parse import urlencode

import pytest

from tests.http.socket_client import CANCEL, COMMIT, DONE, audio, config, converse, events, text
from tests.http.sound import runs
from tests.http.stage import Stage, ask, multipart, problem, reply_to
from tests.pool.puppets import ONE_SPEAKER
from tests.support import READBACK, REALTIME_READBACK, REALTIME_VOICES, Daemon, heard
from workerpool import SetupError, TTSServer
from workerpool.messages import Finished, Segment
from workerpool.units import FRAME_SAMPLES

SERVERS = {"SQL": "sequel", "Ann": "On", "gif": "jif"}
OWN = {"gif": "ghif", "New York": "Noo Yawk"}
SCRIPT = "Ann: Ann likes **SQL**.\nBo: A GIF of New York."
CAST = {"Ann": "b", "Bo": "c"}
SAID = [("b", "On likes sequel."), ("c", "A ghif of Noo Yawk.")]
WRITTEN = [("Ann", "Ann likes SQL."), ("Bo", "A GIF of New York.")]
FRENCH = "Le café était fermé, et nous sommes allés à la crêperie près de l'école."


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    (file := tmp_path_factory.mktemp("lexicon") / "words.json").write_text(json.dumps(SERVERS))
    return file


@pytest.fixture(scope="module")
def voices(tones, tmp_path_factory):
    folder = shutil.copytree(tones, tmp_path_factory.mktemp("library") / "voices")
    for name, tone in {
        "Smith, Jo": "d",
        "a,c": "d",
        "[old] Al": "c",
        unicodedata.normalize("NFD", "É, Z"): "b",
    }.items():
        shutil.copy(tones / f"{tone}.wav", folder / f"{name}.wav")
    return folder


@pytest.fixture(scope="module")
def server(voices, words):
    with Daemon("--voices", voices, "--voice", "a", "--lexicon", words) as running:
        yield running


@pytest.fixture(scope="module")
def realtime(words):
    flags = "--voices", REALTIME_VOICES, "--voice", "hz200", "--lexicon", words
    with Daemon(*flags, model=REALTIME_READBACK) as running:
        yield running


def captions(segments):
    return [(segment["speaker"], segment["text"]) for segment in segments]


def test_a_lexicon_changes_the_speech_but_no_label_or_segment(server):
    [take] = server.tts(SCRIPT, voice=CAST, lexicon=OWN, response="json").json["takes"]
    assert heard(base64.b64decode(take["audio"])) == SAID
    assert captions(take["segments"]) == WRITTEN
    assert heard(server.tts("A GIF of New York.").body) == [("a", "A jif of New York.")]


def test_a_lexicon_comes_in_a_query_or_a_form(server):
    fields = {"text": SCRIPT, "voice": json.dumps(CAST), "lexicon": json.dumps(OWN)}
    assert heard(server.call("/tts?" + urlencode(fields), method="POST").body) == SAID
    assert heard(server.call("/tts", *multipart(**{k: v.encode() for k, v in fields.items()})).body) == SAID


def test_a_lexicon_on_openais_route(server):
    body = {"input": SCRIPT, "voice": CAST, "lexicon": OWN, "response_format": "pcm", "stream_format": "sse"}
    *deltas, done = (json.loads(line[5:]) for line in server.call("/v1/audio/speech", body).body.splitlines() if line)
    assert runs(b"".join(base64.b64decode(delta["audio"]) for delta in deltas)) == SAID
    assert captions(done["segments"]) == WRITTEN


def test_a_lexicon_applies_to_text_as_typed(server):
    assert heard(server.tts("*SQL*  it is", normalize=False).body) == [("a", "*sequel*  it is")]


def test_a_lexicon_on_a_websocket_lasts_until_the_next_config(server):
    items = converse(server, config(voice=CAST, lexicon=OWN), *map(text, SCRIPT), COMMIT, config(), text("gif"), DONE)
    assert runs(audio(items)) == [*SAID, ("a", "jif")]
    assert "New York" in events(items, "audio.start")[1]["sentence_text"]


@pytest.mark.parametrize(
    ("script", "said"), [(SCRIPT, SAID), ("[pause 0.2s] New York is New", [("b", "Noo Yawk is New")])]
)
def test_a_lexicon_in_an_incremental_reply(realtime, script, said):
    options = config(voice={"Ann": "hz400", "Bo": "hz1600"}, lexicon=OWN, incremental=True)
    assert runs(audio(converse(realtime, options, *map(text, script), DONE))) == said


def test_segments_keep_the_written_words_where_a_turn_is_cut_into_jobs():
    written = "SQL in New York. " * 250
    body = {"text": written, "lexicon": SERVERS | OWN, "response": "json"}
    with Stage(capabilities=ONE_SPEAKER) as stage:
        texts = [turn["text"] for turn in stage.call("/v1/audio/script", body).json["turns"]]
        connection = ask(stage, **body)
        for shown in texts:
            job = stage.job()
            assert job.turns[0].text == shown
            stage.begin(job)
            stage.say(Finished(job.id, "stop", [Segment(0, FRAME_SAMPLES, 0)]))
        [take] = reply_to(connection).json["takes"]
    assert len(texts) > 1
    assert " ".join(texts) == ("sequel in Noo Yawk. " * 250).strip()
    assert " ".join(segment["text"] for segment in take["segments"]) == written.strip()


@pytest.mark.parametrize("lexicon", ["words.json", ["a"], {"a": 1}, {"a": ""}, "[]", {"a": "\ud83d"}], ids=ascii)
def test_a_bad_lexicon_is_refused_on_every_route(server, lexicon):
    for route, field in ("/tts", "text"), ("/v1/audio/script", "text"), ("/v1/audio/speech", "input"):
        problem(server.call(route, {field: "Hi.", "lexicon": lexicon}), 400)
    assert converse(server, config(lexicon=lexicon), text("Hi."), DONE)[0]["type"] == "error"


def test_in_python(voices, words):
    with TTSServer(model_path=READBACK, compile_model=False, voices=voices, lexicon=words) as server:
        assert heard(server.submit(SCRIPT, voice=CAST, lexicon=OWN).result(120)) == SAID
        assert runs(b"".join(server.stream("SQL", voice="Smith, Jo"))) == [("d", "sequel")]
    with pytest.raises(SetupError, match="--lexicon"):
        TTSServer(model_path=READBACK, lexicon=words.with_name("missing.json")).start()


@pytest.mark.skipif(not importlib.util.find_spec("piper"), reason="needs the piper extra")
def test_on_piper():
    long = "a much longer phrase that takes several seconds to read aloud"
    with Daemon(model="piper") as piper:
        plain, respelt = (piper.tts("SQL.", lexicon=each, response="json").json for each in ({}, {"SQL": long}))
    assert respelt["takes"][0]["duration"] > plain["takes"][0]["duration"] + 1
    assert captions(respelt["takes"][0]["segments"]) == [("Speaker 1", "SQL.")]


@pytest.mark.parametrize(
    ("voice", "cast"),
    [("Smith, Jo", "d"), ("Smith, Jo,b", "db"), ("c, Smith, Jo", "cd"), ("[old] Al", "c"), ("É, Z,[old] Al", "bc")],
)
def test_a_voice_works_as_it_is_listed(server, voice, cast):
    script = "\n".join(f"Speaker {number}: Hi." for number, _ in enumerate(cast, 1))
    said = [(tone, "Hi.") for tone in cast]
    assert heard(server.tts(script, voice=voice).body) == said
    speech = server.call("/v1/audio/speech", {"input": script, "voice": {"id": voice}, "response_format": "pcm"})
    assert runs(speech.body) == said
    assert runs(audio(converse(server, config(voice=voice), text(script), DONE))) == said
    turns = server.call("/v1/audio/script", {"text": script, "voice": voice}).json["turns"]
    assert {turn["voice"] for turn in turns} <= {each["id"] for each in server.call("/v1/audio/voices").json["voices"]}


@pytest.mark.parametrize(("given", "cast"), [(["a", "c"], "ac"), (["a,c", "Smith, Jo"], "d"), (['["a","c"]'], "ac")])
def test_separate_names_are_never_joined(server, given, cast):
    query = urlencode({"text": "Speaker 1: Hi.\nSpeaker 2: Yo.", "voice": given}, doseq=True)
    assert "".join(tone for tone, _ in heard(server.call(f"/tts?{query}", method="POST").body)) == cast


def part(data, content_type):
    head = f'--x\r\nContent-Disposition: form-data; name="text"\r\nContent-Type: {content_type}\r\n\r\n'
    return head.encode() + data + b"\r\n--x--\r\n"


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        ("Zoé".encode("mac-roman"), "text/plain; charset=macintosh"),
        ("Zoé".encode("utf-16-be"), 'text/plain; charset="UTF-16BE"'),
        ("Zoé".encode("utf-8-sig"), "text/plain; charset="),
        ('{"text": "Zoé"}'.encode("latin-1"), "application/json; charset=ISO-8859-1"),
        (b"text=Zo%8E", "application/x-www-form-urlencoded; charset=macintosh"),
        (part("Zoé".encode("mac-roman"), "text/plain; charset=macintosh"), "multipart/form-data; boundary=x"),
        (part("Zoé".encode("mac-roman"), "text/plain"), "multipart/form-data; boundary=x; charset=macintosh"),
    ],
)
def test_a_charset_is_obeyed(server, body, content_type):
    reply = server.call("/tts?response=json", body, {"Content-Type": content_type}).json
    assert (heard(base64.b64decode(reply["takes"][0]["audio"])), reply["warnings"]) == ([("a", "Zoé")], [])


def test_a_charset_is_obeyed_on_openais_route(server):
    body = '{"input": "Zoé", "response_format": "pcm"}'.encode("utf-16")
    reply = server.call("/v1/audio/speech", body, {"Content-Type": "application/json; charset=utf-16"})
    assert runs(reply.body) == [("a", "Zoé")]


@pytest.mark.parametrize(("charset", "cause"), [("utf-8", "byte 3"), ("klingon", "klingon"), ("punycode", "Unknown")])
def test_a_wrong_charset_is_refused(server, charset, cause):
    reply = server.call("/tts", b"Zo\xe9.", {"Content-Type": f"text/plain; charset={charset}"})
    assert cause in problem(reply, 400)["message"]


@pytest.mark.parametrize("as_form", [False, True])
def test_a_guessed_code_page_is_a_warning(server, as_form):
    data = FRENCH.encode("cp1252")
    request = multipart(text=data) if as_form else (data, {"Content-Type": "text/plain"})
    reply = server.call("/tts?response=json", *request).json
    assert heard(base64.b64decode(reply["takes"][0]["audio"])) == [("a", FRENCH)]
    [warning] = reply["warnings"]
    assert "cp1252" in warning
    assert server.call("/v1/audio/script", *request).json["warnings"] == [warning]


@pytest.mark.parametrize("incremental", [False, True])
def test_a_name_keeps_its_voice_until_the_list_changes(realtime, incremental):
    pair, other = (config(voice=["hz200", last], incremental=incremental) for last in ("hz400", "hz1600"))
    replies = [pair, text("Host: One."), COMMIT, text("Guest: Two."), COMMIT, text("Host: Three."), COMMIT]
    replies += [pair | {"seed": 1}, text("Guest: Four."), COMMIT, text("Caller: Five."), COMMIT]
    items = converse(realtime, *replies, other, text("Caller: Six."), DONE)
    assert runs(audio(items)) == [("a", "One."), ("b", "Two."), ("a", "Three."), ("b", "Four."), ("a", "Six.")]
    [error] = events(items, "error")
    assert all(name in error["message"] for name in ("Host", "Guest", "Caller"))


@pytest.mark.parametrize("as_form", [False, True])
@pytest.mark.parametrize(
    ("sent", "said"),
    [
        *((same, same) for same in ["a", "é", "好", "+AGE- x", "+/v8 x", "~{<:Ky2;S{#~}", "GIF89a is old."]),
        *[("😀 a", "a"), ("\x1b[1mHi\x1b[0m", "Hi"), ("Hi\x00", "Hi"), ("Hi\x1a", "Hi")],
    ],
)
def test_utf8_needs_no_charset(server, as_form, sent, said):
    request = multipart(text=sent.encode()) if as_form else (sent.encode(), {"Content-Type": "text/plain"})
    assert [turn["text"] for turn in server.call("/v1/audio/script", *request).json["turns"]] == [said]


def halves(whole):
    units = whole.encode("utf-16-le")
    return [text(units[at : at + 2].decode("utf-16-le", "surrogatepass")) for at in range(0, len(units), 2)]


@pytest.mark.parametrize("incremental", [False, True])
def test_the_halves_of_a_character_join_across_messages(realtime, incremental):
    items = converse(realtime, config(incremental=incremental), *halves("Hi 😀 to 𠮷田 now."), DONE)
    assert (runs(audio(items)), events(items, "error")) == ([("a", "Hi to 𠮷田 now.")], [])


@pytest.mark.parametrize("ending", [COMMIT, CANCEL], ids=["commit", "cancel"])
def test_a_half_with_no_partner_costs_no_word(server, ending):
    high, low = halves("𠮷")
    items = converse(server, config(), high, ending, low, text("One\ud83dtwo"), high, DONE)
    assert (runs(audio(items)), events(items, "error")) == ([("a", "One two")], [])
