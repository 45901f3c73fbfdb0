"""Incremental parsers. Text goes in, values come out, and nothing here does I/O."""
