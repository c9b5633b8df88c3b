"""What /metrics reports."""

from collections.abc import Callable, Iterator
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moejax.serving.worker import Worker
from moejax.umia.base import DECODE, PREFILL

_SECONDS = [step * 10**power / 1000 for power in range(5) for step in (1, 1.5, 2, 3, 5, 7.5)]


class Metrics(Collector):
    """Handlers record the latencies. The rest is read from the scheduler when it is asked for."""

    def __init__(self, worker: Worker, describe: Callable[[], dict[str, Any]]) -> None:
        self._describe = describe
        self._worker, self.registry = worker, prometheus.CollectorRegistry()
        self.first_token, self.per_token = (
            prometheus.Histogram(f"moejax_{name}", text, buckets=_SECONDS, registry=self.registry)
            for name, text in [
                ("time_to_first_token_seconds", "From a request's arrival to its first token."),
                ("time_per_output_token_seconds", "A reply's mean, after its first token."),
            ]
        )
        self.replies = prometheus.Counter(
            "moejax_replies", "Replies, by how they ended.", ["reason"], registry=self.registry
        )
        for reason in ("stop", "length", "tool_calls", "abandoned", "error"):
            self.replies.labels(reason)
        self.prompt_tokens, self.cached_tokens, self.generated_tokens = (
            prometheus.Counter(f"moejax_{name}_tokens", text, registry=self.registry)
            for name, text in [
                ("prompt", "Tokens of prompts."),
                ("cached", "Tokens of prompts that were found in the cache."),
                ("generated", "Tokens of replies."),
            ]
        )
        prometheus.ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        scheduler = self._worker.scheduler
        for name, text, value in [
            ("queue_length", "Replies that wait for a place.", self._worker.queue_length),
            ("requests_running", "Replies in the batch.", len(scheduler.running)),
            ("cache_pages", "Pages in the cache.", scheduler.pages),
            ("cache_pages_held", "Pages that running replies hold.", scheduler.held_pages),
        ]:
            yield GaugeMetricFamily(f"moejax_{name}", text, value)
        for name, text, value in [
            ("preemptions", "Replies set back for want of pages.", scheduler.preemptions),
            ("drafted_tokens", "Guessed tokens that steps checked.", scheduler.totals.drafted),
            ("accepted_tokens", "Those that were right.", scheduler.totals.accepted),
        ]:
            yield CounterMetricFamily(f"moejax_{name}", text, value)
        for name, text, values in [
            ("computed_tokens", "Tokens that ran through the model.", scheduler.totals.tokens),
            ("experts_refined", "For those tokens, in a mean layer.", scheduler.totals.refined),
        ]:
            family = CounterMetricFamily(f"moejax_{name}", text, labels=["phase"])
            family.add_metric(["prefill"], values[PREFILL])
            family.add_metric(["decode"], values[DECODE])
            yield family
        if "balance" in (facts := self._describe()):
            yield from _of_mesh(facts)


def _of_mesh(facts: dict[str, Any]) -> Iterator[Metric]:
    text = "The mean load of a device over the greatest, in the mean layer of the steps so far."
    yield GaugeMetricFamily("moejax_balance", text, facts["balance"] or 1)
    text = "Steps that kept the old placement, because a plan was late."
    yield CounterMetricFamily("moejax_late_plans", text, facts["steps_with_late_plan"])
    text = "Choices of an expert that each device has run."
    family = CounterMetricFamily("moejax_device_tokens", text, labels=["device"])
    for device, tokens in enumerate(facts["tokens_per_device"]):
        family.add_metric([str(device)], tokens)
    yield family
