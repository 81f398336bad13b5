"""Text in as it is written, audio out as it is made. Every streaming protocol is a `Conversation`.

client ─► conversation ─► its sessions ─► replies ─► by_sentence or incremental ─► listener ─► client
"""

from workerpool.session.compatible import refuse_other_voice
from workerpool.session.config import Config, read_config
from workerpool.session.conversation import Conversation
from workerpool.session.reply import Reply
from workerpool.session.sentence import Listener, Sentence
from workerpool.session.session import Session

__all__ = ["Config", "Conversation", "Listener", "Reply", "Sentence", "Session", "read_config", "refuse_other_voice"]
