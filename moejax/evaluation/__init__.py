"""Measuring a model: its quality, its speed and its routing."""
