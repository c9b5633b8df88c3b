"""Joining the processes of one job."""

from moejax.distributed.job import init

__all__ = ["init"]
