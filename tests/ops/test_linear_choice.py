"""Whatever the table holds, the schedules that come of it are sound."""

from dataclasses import replace
from itertools import pairwise, product

import pytest

from samebits.bench.linear_case import problem_of
from samebits.formats.plain import UnpackedLoader
from samebits.ops.launch import Target, cdiv
from samebits.ops.linear import choice as linear_choice
from samebits.ops.linear import persistent_rule, tiled_rule
from samebits.ops.linear.rule import MIN_COLUMNS, MIN_HEIGHT, ROW_CLASSES, UNSTACKED, Problem, warm_up_rows
from tests.support.offline import SHARED_BYTES

H200 = Target(90, 132, SHARED_BYTES[90])


@pytest.mark.parametrize("k", [32, 576, 4096, 14336])
@pytest.mark.parametrize("n", [1, 896, 2048, 4096, 6144, 7168, 10240, 128256])
@pytest.mark.parametrize("form", ["w16x16", "w8x8", "w8x16"])
def test_the_rows_layout_and_card_leave_the_segments_and_the_instruction_alone(form, n, k):
    segments = Problem(1, n, k).segments
    for rows in (1, 2, 3, 8, 9, 17, 33, 65, 129, 257, 513, 1025, 100_000):
        for gated, k_major, sms in ((False, True, 132), (True, False, 114)):
            p = problem_of(form, n, k, rows)
            p = p._replace(gated=gated, loader=replace(p.loader, k_major=k_major))
            s = linear_choice.choose(p, H200._replace(sms=sms))
            stack = 1 if s.split in UNSTACKED else segments
            assert p.segments == segments
            assert stack * s.block_n >= MIN_HEIGHT and stack * s.block_m >= MIN_COLUMNS
            assert s.block_k == 128 or form in ("w16x16", "w8x16")
            assert cdiv(k if s.split == "serial" else p.segment, s.block_k) % s.unroll == 0


@pytest.mark.parametrize("n", [576, 3072, 4608, 37888])
def test_the_rows_of_a_class_share_a_schedule(n):
    for fewer, most in pairwise(ROW_CLASSES):
        first, last = (linear_choice.choose(Problem(rows, n, 3584), H200) for rows in (fewer + 1, most))
        assert first == last


def test_the_copy_engine_never_gets_a_tile_with_more_rows_than_x():
    schedules = {
        rows: linear_choice.choose(Problem(rows, 4096, 4096, tma=True), H200) for rows in range(1, 600)
    }
    assert all(rows >= s.block_m for rows, s in schedules.items() if s.tma)
    assert schedules[599].tma


def test_a_spread_stores_few_sums_however_many_the_rows():
    for rows in (256, 4096, 100_000):
        for n in (64, 896, 4096):
            p = Problem(rows, n, 16384)
            if linear_choice.choose(p, H200).split == "spread":
                assert 4 * p.segments * rows * n < 100e6


# The interpreter has no Gluon, so under it the rule never picks this kernel.
@pytest.mark.large
@pytest.mark.parametrize("form", ["w16x16", "w8x8"])
def test_the_persistent_kernel_takes_long_prompts_and_fills_over_half_of_a_tile(form):
    for n, rows in product((64, 4096, 6144, 28672), (1, 33, 100, 128, 200, 256, 9000)):
        p = problem_of(form, n, 4096, rows)._replace(tma=True)
        if schedule := persistent_rule.for_plain(p, H200):
            assert 2 * rows > schedule.block_m and schedule.stages >= 2
        assert schedule or rows < 9000 or n == 64
        assert persistent_rule.for_plain(p._replace(tma=False), H200) is None
        uneven = persistent_rule.for_plain(p._replace(k=4100), H200)
        assert uneven is None or rows >= uneven.block_m


@pytest.mark.large
@pytest.mark.parametrize("form", ["w16x16", "w8x8", "w12x16", "int4"])
@pytest.mark.parametrize(("n", "k"), [(2560, 9728), (6144, 4096), (19456, 2560), (28672, 4096)])
def test_a_warm_up_meets_every_kernel(form, n, k):
    def kernel(rows):
        p = problem_of(form, n, k, rows)._replace(tma=True, rounds=True)
        schedule = tiled_rule.choose(p, H200) if p.loader.tiled else persistent_rule.for_plain(p, H200)
        if schedule is None and p.loader.tiled:
            p = p._replace(loader=UnpackedLoader(four_bit=p.loader.four_bit))
            schedule = persistent_rule.for_plain(p, H200)
        schedule = schedule or linear_choice.choose(p, H200)
        return schedule, isinstance(schedule, persistent_rule.ManyRows) and rows < schedule.block_m

    for most in (100, 700, 2500):
        assert set(map(kernel, warm_up_rows(most))) == set(map(kernel, range(1, most + 1)))
        assert max(warm_up_rows(most)) == most
