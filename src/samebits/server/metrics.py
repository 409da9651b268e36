"""What `/metrics` reports: the engine's counts, and the requests' statuses and times."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from samebits import LLM

# Both tables are keyed by the fields of `LLM.stats`.
GAUGES = {
    "running": "Samples in the batch",
    "waiting": "Samples that wait for a place in the batch",
    "pages": "Pages in the cache",
    "free_pages": "Pages that are free or can be reclaimed",
}
COUNTERS = {
    "prompt_tokens": "Prompt tokens taken in",
    "cached_tokens": "Prompt tokens found in the prefix cache",
    "generated_tokens": "Tokens generated",
    "drafted_tokens": "Tokens drafted by speculation",
    "accepted_tokens": "Drafted tokens that were accepted",
    "preemptions": "Times that a sample gave up its pages",
}
# Under this key of its ASGI scope, a request has the pattern of its route.
ROUTE = "samebits.route"
SECONDS = [0.001 * 2**power for power in range(19)]


class Metrics(Collector):
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.responses = Counter(
            "samebits_responses", "Responses begun", ["route", "status"], registry=self.registry
        )
        self.first_token = self._times("first_token", "From a parsed request to its first token")
        self.duration = self._times("request", "From a parsed request to its last token")

    def _times(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"samebits_{name}_seconds", meaning, buckets=SECONDS, registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        stats = self._llm.stats()
        for family, meanings in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
            for name, meaning in meanings.items():
                yield family(f"samebits_{name}", meaning, getattr(stats, name))

    def count_responses(self, app: ASGIApp) -> ASGIApp:
        """Middleware. It labels by route and not by path, so that clients cannot add series."""

        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            async def counting(message: Message) -> None:
                if message["type"] == "http.response.start":
                    self.responses.labels(scope.get(ROUTE, "unknown"), message["status"]).inc()
                await send(message)

            await app(scope, receive, counting)

        return counted
