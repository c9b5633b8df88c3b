"""Backends, the loaded model, and generation."""
