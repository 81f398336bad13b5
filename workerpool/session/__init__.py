"""Text in pieces, audio out."""
