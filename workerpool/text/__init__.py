"""Users' text, made ready to speak: pure functions that take time linear in their input."""

from workerpool.text.decoding import decode_text
from workerpool.text.dialogue import Dialogue
from workerpool.text.incremental import ScriptStream, Settled
from workerpool.text.script import Script, is_speakable, parse_script, silence_of
from workerpool.text.sentences import SentenceStream, split_sentences

__all__ = [
    "Dialogue",
    "Script",
    "ScriptStream",
    "SentenceStream",
    "Settled",
    "decode_text",
    "is_speakable",
    "parse_script",
    "silence_of",
    "split_sentences",
]
