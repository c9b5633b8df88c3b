"""Turns requests into tokens: the scheduler, its pools of state, sampling and the executors."""
