"""Prometheus metrics, under vLLM's names so that its dashboards carry over."""

from collections.abc import Iterator

from flask import Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from minidist.common.sequence import Sequence
from minidist.engine.observer import Observer
from minidist.llm import LLM

BUCKETS = [float(f"{digit}e{power}") for power in range(-3, 3) for digit in (1, 2, 5)]
LATENCIES = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "Between two tokens of a request.",
    "e2e_request_latency_seconds": "From arrival to the end.",
    "request_queue_time_seconds": "From arrival to the first step.",
}


class RequestMetrics(Observer):
    """Counts choices as they finish, and times each request by its first choice."""

    def __init__(self, model: str, registry: CollectorRegistry) -> None:
        labels = ["model_name", "finished_reason"]
        successes = Counter("minidist:request_success", "Choices that finished.", labels, registry=registry)
        self._successes = {reason: successes.labels(model, reason) for reason in ("stop", "length")}
        self._first_token, self._between_tokens, self._whole, self._queued = (
            Histogram(f"minidist:{name}", text, ["model_name"], buckets=BUCKETS, registry=registry).labels(model)
            for name, text in LATENCIES.items()
        )
        self._last_token: dict[str, float] = {}  # When each running request had it.

    def on_token(self, seq: Sequence, now: float) -> None:
        if seq.index != 0:
            return
        if seq.request_id in self._last_token:
            self._between_tokens.observe(now - self._last_token[seq.request_id])
        else:
            self._first_token.observe(now - _time_of(seq, "queued"))
        self._last_token[seq.request_id] = now

    def on_event(self, seq: Sequence, event: str, now: float) -> None:
        succeeded = event == "finished" and seq.finish_reason in self._successes
        if succeeded:
            self._successes[str(seq.finish_reason)].inc()
        if seq.index != 0:
            return
        if event == "prefill_begin":
            self._queued.observe(now - _time_of(seq, "queued"))
        if succeeded:
            self._whole.observe(now - _time_of(seq, "queued"))
        if event == "finished":
            self._last_token.pop(seq.request_id, None)


def _time_of(seq: Sequence, event: str) -> float:
    return next(time for name, time in seq.events if name == event)


class Metrics(Collector):
    def __init__(self, llm: LLM, model: str) -> None:
        self._llm, self._model = llm, model
        self._registry = CollectorRegistry()
        self._registry.register(self)
        llm.observers.add(RequestMetrics(model, self._registry))

    def response(self) -> Response:
        return Response(generate_latest(self._registry), content_type=CONTENT_TYPE_LATEST)

    def collect(self) -> Iterator[Metric]:
        stats = self._llm.stats()
        device_share = stats.device_blocks_used / (stats.device_blocks_total or 1)
        host_share = stats.cpu_blocks_used / (stats.cpu_blocks_total or 1)
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, text, value in (
            (gauge, "num_requests_running", "Sequences that hold device blocks.", stats.running),
            (gauge, "num_requests_waiting", "Sequences in a queue.", stats.waiting),
            (gauge, "num_requests_swapped", "Sequences swapped to the host.", stats.swapped),
            (gauge, "kv_cache_usage_perc", "Device blocks held, 0 to 1.", device_share),
            (gauge, "cpu_cache_usage_perc", "Host blocks held, 0 to 1.", host_share),
            (counter, "prompt_tokens", "Prompt tokens admitted.", stats.prefix_query_tokens),
            (counter, "generation_tokens", "Tokens generated.", stats.generated_tokens),
            (counter, "num_preemptions", "Swap-outs and recomputes.", stats.swap_outs + stats.recomputes),
            (counter, "prefix_cache_queries", "Prompt tokens looked up.", stats.prefix_query_tokens),
            (counter, "prefix_cache_hits", "Prompt tokens found.", stats.prefix_hit_tokens),
            (counter, "spec_decode_num_draft_tokens", "Draft tokens that speculation proposed.", stats.draft_tokens),
            (counter, "spec_decode_num_accepted_tokens", "Draft tokens that were accepted.", stats.accepted_tokens),
            (counter, "migrations", "KV transfers from prefill to decode.", stats.migrations),
            (counter, "restarts", "Replicas that failed and were restarted.", stats.restarts),
        ):
            family = kind(f"minidist:{name}", text, labels=["model_name"])
            family.add_metric([self._model], value)
            yield family
