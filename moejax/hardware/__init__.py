"""Checking, measuring and tuning a machine, and estimating what it can run."""
