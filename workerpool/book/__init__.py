"""Audiobooks: from a document to chapters of pieces, and from their takes to one file."""
