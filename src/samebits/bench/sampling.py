"""The suite of `sample`. Every figure includes the chosen token's log-probability."""

from collections.abc import Iterator
from itertools import product

from samebits.bench.report import Measurement
from samebits.bench.sampling_case import Recipe, SamplingCase
from samebits.bench.timing import graph_time

RECIPES = {
    "greedy": Recipe(),
    "temperature": Recipe(0.8),
    "top-p 0.9": Recipe(0.8, top_p=0.9),
    "top-k 50 and top-p 0.9": Recipe(0.8, 50, 0.9),
}
CALLS = 16


def sampling_suite(suite: str) -> Iterator[Measurement]:
    for (name, recipe), kind, rows in product(RECIPES.items(), ("peaked", "flat"), (1, 32)):
        case, label = SamplingCase(rows, kind == "peaked", recipe), f"{name}, {kind}, R = {rows}"
        times = {}
        for side, call in (("samebits", case.call), ("torch", case.eager)):
            case.check(f"{side} on {label}", *call(0))
            times[side] = graph_time(call, calls=CALLS)
        yield Measurement(suite, label, times["samebits"], peers={"torch": times["torch"]})
