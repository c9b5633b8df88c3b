"""Continuous batching: requests join and leave a running batch, and share what they can."""
