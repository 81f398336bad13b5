"""A script that arrives in pieces, parsed word by word with the whole text's own patterns.

pieces ─► markup ─► script (lines and labels) ─► turns (cleaning and pauses) ─► passages
"""

from workerpool.text.incremental.script import ScriptStream, Settled

__all__ = ["ScriptStream", "Settled"]
