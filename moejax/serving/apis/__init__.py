"""A file for each API: how its requests are translated, and how its responses are written."""
