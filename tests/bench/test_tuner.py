import json

import pytest

from samebits.bench import tuner
from samebits.bench.linear_case import TUNED
from samebits.bench.tuner import Timing
from samebits.ops.launch import Target
from samebits.ops.linear import choice as linear_choice
from samebits.ops.linear import rule as linear_rule
from samebits.ops.linear.rule import ROW_CLASSES, SEGMENTS_BY_WIDTH, Problem, Tiling

H200 = Target(90, 132, 232448)


def test_the_winner_has_the_best_geometric_mean_over_the_shapes_of_its_class():
    small, large = Problem(8, 4096, 4096), Problem(8, 4096, 14336)
    a, b, c = (Tiling("stacked", 64, 8, 256, 4, stages) for stages in (3, 4, 5))
    times = [(small, a, 10), (large, a, 30), (small, b, 8), (large, b, 33), (small, c, 1)]
    entries = tuner.table_entries((Timing(*time) for time in times), H200)
    assert json.loads(tuner.table_text(entries)) == {"w16x16 n<=4224 m<=8": list(b)}


def fitted_costs(costs):
    """What the tuner makes of one tile's times, if they follow these costs exactly."""
    timings = [
        Timing(p, t, sum(c * w for c, w in zip(costs, linear_choice.work_of(t, p, H200), strict=True)))
        for job in tuner.plan(["w16x16"], [128], H200)
        for p, tilings in job.items()
        for t in tilings
        if t[1:6] == (64, 128, 256, 4, 4)
    ]
    (found,) = tuner.table_entries(timings, H200).values()
    return found


def test_a_tiles_costs_are_recovered_from_its_times():
    costs = [1.0, 0.5, 2.0, 1.5, 1.25, 0.75]
    assert fitted_costs(costs) == pytest.approx(costs)


def test_no_cost_is_negative():
    found = fitted_costs([1.0, 0.5, 2.0, -0.5, 1.25, 0.75])
    assert found[3] == 0 and min(found) >= 0 and found[2] > 1


def test_every_class_has_a_shape_a_candidate_and_an_entry():
    assert {linear_rule.width_class(n) for n, _ in tuner.SHAPES} == set(SEGMENTS_BY_WIDTH)
    for job in tuner.plan(TUNED, ROW_CLASSES, H200):
        for problem, tilings in job.items():
            assert tilings
            assert linear_choice.choose(problem, H200).split in ("stacked", "serial", "spread")
