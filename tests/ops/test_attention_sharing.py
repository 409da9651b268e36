"""Draft trees, beams and shared prefixes."""

import pytest
import torch

import samebits as sb
from tests.support.asserts import assert_near, assert_same_bits
from tests.support.caches import attend, draft_mask, ints, joined, lay_out, ramp, random_sequence


@pytest.mark.parametrize(
    ("window", "want"), [(None, [3.2, 6, 7.666667, 12.285714]), (3, [5, 11, 14.333333, 26.666667])]
)
def test_a_window_counts_along_the_path(device, window, want):
    sequence = ramp(8, device)
    sequence.v[4:] = torch.tensor([10, 20, 30, 40], device=device)[:, None, None]
    out, _ = attend([sequence], [4], draft_mask=draft_mask([[-1, 0, 0, 2]], device)[0], window=window)
    assert_near(out[:, 0, 0], want, 1e-6)


@pytest.mark.parametrize("nodes", [*(pytest.param(n, marks=pytest.mark.large) for n in (31, 32, 65)), 33])
def test_trees_across_words_of_the_mask(device, nodes):
    mask, paths = draft_mask([[max(node - 1 - node % 3, -1) for node in range(nodes)]], device)
    mask[:, -1] |= -1 << nodes % 32 if nodes % 32 else 0
    out, _ = attend([ramp(60 + nodes, device)], [nodes], draft_mask=mask, window=9)
    seen = [[*range(60), *(60 + node for node in path)][-9:] for path in paths]
    assert_near(out[:, 0, 0], [sum(keys) / 9 for keys in seen], 1e-6)


def test_drafts_are_turned_by_their_depth_and_stored_in_order(device):
    s, rope = random_sequence(4, device), sb.Rope(sb.Rope.make_table(torch.rand(32, device=device), 16))
    tree, apart = torch.zeros(2, 1, 16, 2, 64).to(s.k), torch.zeros(2, 4, 16, 2, 64).to(s.k)
    layout = {"q_starts": ints([0, 4], device), "draft_mask": draft_mask([[-1, 0, 0, 2]], device)[0]}
    q = sb.append_kv(s.k, s.v, *tree, ints([9], device), q=s.q, rope=rope, **layout)
    lengths = ints([6, 7, 7, 8], device)
    assert_same_bits(q, sb.append_kv(s.k, s.v, *apart, lengths, q=s.q, rope=rope))
    assert_same_bits(tree[:, 0, 5:9], apart[:, range(4), lengths - 1])


def test_more_drafts_than_keys(device, on_kernels):
    sequence, mask = ramp(4, device), draft_mask([[-1, 0, 0, 2]], device)[0]
    layout = lay_out([sequence])
    assert not attend([sequence], [4], {**layout, "seq_lens": ints([0], device)}, draft_mask=mask)[0].any()
    layout["seq_lens"][0] = 3
    if on_kernels:
        assert attend([sequence], [4], layout, draft_mask=mask)[0].isnan().all()
    else:
        with pytest.raises(ValueError, match="sequence 0 has 4 drafts"):
            attend([sequence], [4], layout, draft_mask=mask)


def with_prefix(lengths, shared, device):
    prompt = random_sequence(shared, device, (2, 1), 16)
    return [joined([prompt, random_sequence(n, device, (2, 1), 16)]).cut(n) for n in lengths]


def test_sequences_outside_the_groups_or_shorter_than_their_prefix(device):
    sequences = (
        with_prefix([70], 0, device)
        + with_prefix([140, 300, 1, 270], 260, device)
        + with_prefix([9], 0, device)
    )
    groups = ints([1, 1, 5], device), ints([64, 260], device)
    for got, want in zip(attend(sequences, shared_prefix=groups), attend(sequences), strict=True):
        assert_same_bits(got, want)


def test_a_prefix_is_read_from_its_first_sequence_alone(device, on_kernels):
    if not on_kernels:
        pytest.skip("the CPU back end reads each sequence's own keys")
    sequences = with_prefix([140, 150], 130, device)
    want, _ = attend(sequences)
    sequences[1].k[:128] = torch.nan
    assert_same_bits(attend(sequences, shared_prefix=(ints([0, 2], device), ints([130], device)))[0], want)


@pytest.mark.parametrize(
    ("name", "at", "value", "spoiled"),
    [
        ("beam_indices", (0, 1, 80), 2, [1]),
        ("beam_indices", (1, 1, 99), -(2**31), [3]),
        ("beam_indices", (1, 0, 5), 2**31 - 1, [2, 3]),
        ("v_page_table", (1, 5), 10**6, [1]),
        ("seq_lens", 0, 101, [0]),
        ("prefix", 1, -1, [2, 3]),
        ("prefix", 0, 2**31 - 1, [0, 1]),
    ],
)
def test_a_value_out_of_range_spoils_only_the_rows_that_use_it(device, on_kernels, name, at, value, spoiled):
    sequences = with_prefix([100] * 4, 64, device)
    layout = lay_out(sequences, v_table=True)
    layout["beam_indices"] = ints([[0, 1]] * 2, device)[..., None].repeat(1, 1, 100)
    layout["shared_prefix"] = ints([0, 2, 4], device), ints([64, 64], device)
    want, _ = attend(sequences, None, layout)
    (layout["shared_prefix"][1] if name == "prefix" else layout[name])[at] = value
    if not on_kernels:
        with pytest.raises(ValueError, match=rf"{name}.*{value}"):
            attend(sequences, None, layout)
        return
    got, _ = attend(sequences, None, layout)
    clean = [row for row in range(4) if row not in spoiled]
    assert got[spoiled].isnan().all()
    assert_same_bits(got[clean], want[clean])


@pytest.mark.parametrize("starts", [[0, 2**31 - 1, 2], [-5, 1, 2], [2, 1, 0]])
def test_broken_group_starts_stay_in_bounds(device, on_kernels, starts):
    sequences, frame = with_prefix([100] * 2, 64, device), torch.full((6, 2, 16), 7.0, device=device)
    options = {"shared_prefix": (ints(starts, device), ints([64, 64], device)), "out": frame[1:-1]}
    if on_kernels:
        attend(sequences, [2, 2], **options)
        assert (frame[::5] == 7).all()
    else:
        with pytest.raises(ValueError, match=r"shared_prefix\[0\]"):
            attend(sequences, [2, 2], **options)


@pytest.mark.large
def test_wide_beams(device):
    width = 512 if device.type == "cuda" else 40
    prompt, steps = random_sequence(200, device), random_sequence(3 * width, device)
    ancestry = torch.randint(width, (width, 203), device=device) * (torch.arange(203, device=device) >= 200)
    stored = [joined([prompt, steps.pick(slice(3 * beam, 3 * beam + 3))]) for beam in range(width)]
    logical = [
        joined([prompt, steps.pick(row[200:] * 3 + torch.arange(3, device=device))]) for row in ancestry
    ]
    sharing = {
        "beam_indices": ancestry[None],
        "shared_prefix": (ints([0, width], device), ints([200], device)),
    }
    assert_same_bits(attend(logical, None, lay_out(stored), **sharing)[0], attend(logical)[0])
