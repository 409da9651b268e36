"""FlashInfer's attention kernels on a case's own tensors. Each function plans one, and returns its call."""

from typing import Any

import torch

from samebits.bench.attention_case import PAGE_SIZE, AttentionCase, MergeCase
from samebits.bench.measure import Call


def _scratch() -> torch.Tensor:
    return torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")


def _ragged(table: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A page table as FlashInfer takes it: where rows start, their pages, and the keys in each last page."""
    counts = (lengths + PAGE_SIZE - 1) // PAGE_SIZE
    starts = torch.cat([counts.new_zeros(1), counts.cumsum(0, dtype=torch.int32)])
    used = torch.arange(table.shape[1], device=table.device) < counts[:, None]
    return starts, table[used], (lengths - 1) % PAGE_SIZE + 1


def xqa(case: AttentionCase) -> Call:
    import flashinfer

    queries = case.shape.queries
    shape = (case.shape.batch, 1, *[queries] * (queries > 1), *case.q.shape[1:])
    layout = case.table, case.lengths[:, None].view(torch.uint32)
    scratch = _scratch(), case.q.new_zeros(1 << 16, dtype=torch.uint32)
    options: dict[str, Any] = {"kv_layout": "HND", "q_seq_len": queries}
    if isinstance(case.mask, torch.Tensor):
        options["mask"] = case.mask.view(torch.uint16).view(-1, queries, 2)

    def call(index: int) -> torch.Tensor:
        k, v = case.storage[index]
        flashinfer.xqa(
            case.q.view(shape), k, v, *layout, case.out.view(shape), *scratch, *k.shape[1:3], **options
        )
        return case.out

    return call


def decode(case: AttentionCase) -> Call:
    import flashinfer

    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        _scratch(), "HND", use_tensor_cores=True, backend="fa2"
    )
    pages = _ragged(case.table, case.lengths)
    wrapper.plan(*pages, *case.shape.heads, case.shape.head_size, PAGE_SIZE, q_data_type=case.q.dtype)
    return lambda index: wrapper.run(case.q, case.storage[index].unbind())


def cascade(case: AttentionCase) -> Call:
    import flashinfer

    batch, prefix = case.shape.batch, case.shape.prefix
    shared = _ragged(case.table[:1, : prefix // PAGE_SIZE], case.lengths.new_tensor([prefix]))
    own = _ragged(case.table[:, prefix // PAGE_SIZE :], case.lengths - prefix)
    queries = [case.table.new_tensor([0, batch]), case.table.new_tensor(range(batch + 1))]
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, _scratch(), "HND")
    wrapper.plan(
        queries, *map(list, zip(shared, own, strict=True)), 32, 8, 128, PAGE_SIZE, q_data_type=case.q.dtype
    )
    return lambda index: wrapper.run(case.q, case.storage[index].unbind())


def mla(case: AttentionCase) -> Call:
    import flashinfer

    starts, pages, _ = _ragged(case.table, case.lengths)
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_scratch(), backend="fa3")
    queries, dtype = case.table.new_tensor(range(len(starts))), case.q.dtype
    wrapper.plan(
        queries, starts, pages, case.lengths, 128, 512, 64, PAGE_SIZE, False, 576**-0.5, dtype, dtype
    )
    return lambda index: wrapper.run(*case.q.split(512, -1), *case.storage[index, 0, :, 0].split(512, -1))


def merge_state(case: MergeCase) -> Call:
    import flashinfer

    def call(index: int) -> torch.Tensor:
        outs, lses = case.outs[index], case.lses[index]
        return flashinfer.merge_state(outs[0], lses[0], outs[1], lses[1])[0]

    return call
