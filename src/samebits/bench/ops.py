"""The suites that take no model, by name."""

from collections.abc import Callable, Iterator
from functools import partial

from samebits.bench.attention import decode_suite, merge_suite, prefill_suite, sharing_suite
from samebits.bench.experts import experts_suite, routing_suite
from samebits.bench.host import host_suite
from samebits.bench.linear import FORMATS, MAIN, UNSEEN, linear_suite
from samebits.bench.report import Measurement
from samebits.bench.speculation import draft_step_suite, speculation_suite

SUITES: dict[str, Callable[[str], Iterator[Measurement]]] = {
    "linear": partial(linear_suite, problems=MAIN, counts=(1, 2, 4, 8)),
    "linear-batch": partial(linear_suite, problems=MAIN, counts=(16, 32, 64, 256, 4096)),
    "linear-formats": partial(linear_suite, problems=FORMATS, counts=(1, 8)),
    "linear-unseen": partial(linear_suite, problems=UNSEEN, counts=(3, 17, 100)),
    "attention": decode_suite,
    "attention-prefill": prefill_suite,
    "attention-sharing": sharing_suite,
    "merge": merge_suite,
    "routing": routing_suite,
    "experts": experts_suite,
    "host": host_suite,
    "draft-step": draft_step_suite,
    "speculation": speculation_suite,
}
