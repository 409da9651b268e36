import json

from samebits.bench import tuner
from samebits.bench.tuner import Timing
from samebits.ops import linear_rule
from samebits.ops.launch import Target
from samebits.ops.linear_rule import ROW_CLASSES, SEGMENTS_BY_WIDTH, Problem, Tiling


def test_the_winner_has_the_best_geometric_mean_over_the_shapes_of_its_class():
    small, large = Problem(8, 4096, 4096), Problem(8, 4096, 14336)
    a, b, c = (Tiling("stacked", 64, 8, 256, 4, stages) for stages in (3, 4, 5))
    times = [(small, a, 10), (large, a, 30), (small, b, 8), (large, b, 33), (small, c, 1)]
    best = tuner.best_tilings(Timing(*time) for time in times)
    assert best == {linear_rule.class_of(small): b}
    assert json.loads(tuner.table_text(best)) == {"w16x16 n<=4224 m<=8": list(b)}


def test_every_class_is_in_the_table_and_has_a_shape_and_a_candidate():
    assert {linear_rule.width_class(n) for n, _ in tuner.SHAPES} == set(SEGMENTS_BY_WIDTH)
    for base in tuner.FORMATS.values():
        for problem in (base._replace(rows=rows, n=n, k=k) for n, k in tuner.SHAPES for rows in ROW_CLASSES):
            assert tuner.candidates(problem, Target(90, 132, 232448))
            assert linear_rule.class_of(problem).removesuffix(" short") in linear_rule.table()
