"""Prometheus metrics, under vLLM's names so that its dashboards work."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from onefit import _core

_LABEL = ["model_name"]
_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


class Metrics(Collector):
    def __init__(self, service: _core.Service, model: str) -> None:
        self._service = service
        self._model = model
        registry = self._registry = CollectorRegistry()
        registry.register(self)

        def counter(name: str, text: str) -> Counter:
            return Counter(f"vllm:{name}", text, _LABEL, registry=registry).labels(model)

        def seconds(name: str, text: str) -> Histogram:
            return Histogram(f"vllm:{name}_seconds", text, _LABEL, registry=registry, buckets=_SECONDS).labels(model)

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens.")
        self.new_tokens = counter("generation_tokens", "New tokens.")
        self.first_token = seconds("time_to_first_token", "From a request's arrival to its first token.")
        self.next_token = seconds("inter_token_latency", "From one delivery of a request's tokens to the next.")
        self.whole_request = seconds("e2e_request_latency", "From a request's arrival to its end.")
        self._ended = Counter(
            "vllm:request_success", "Ended completions.", [*_LABEL, "finished_reason"], registry=registry
        )

    def count_ended(self, reason: str, completions: int = 1) -> None:
        self._ended.labels(self._model, reason).inc(completions)

    def collect(self) -> Iterator[Metric]:
        load = self._service.load()
        for family, name, text, value in (
            (GaugeMetricFamily, "num_requests_running", "Sequences in the batch.", load.running),
            (GaugeMetricFamily, "num_requests_waiting", "Sequences in the queue.", load.waiting),
            (
                GaugeMetricFamily,
                "kv_cache_usage_perc",
                "The share of KV pages held.",
                load.held_pages / load.most_pages,
            ),
            (CounterMetricFamily, "num_preemptions", "Sequences that gave their pages back.", load.preemptions),
            (CounterMetricFamily, "spec_decode_num_draft_tokens", "Drafts that were checked.", load.draft_tokens),
            (CounterMetricFamily, "spec_decode_num_accepted_tokens", "Drafts that were right.", load.accepted_tokens),
        ):
            metric = family(f"vllm:{name}", text, labels=_LABEL)
            metric.add_metric([self._model], value)
            yield metric

    def page(self) -> bytes:
        return generate_latest(self._registry)
