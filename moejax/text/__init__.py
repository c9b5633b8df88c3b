"""Tokens, chat templates and users' text files. Nothing here imports JAX."""
