"""The launches of one planned `delta_rule`."""

from samebits.delta_args import DeltaArgs, Heads
from samebits.kernels.delta.kernel import DeltaConfig, delta_kernel, delta_output_kernel, delta_records_kernel
from samebits.ops.checks import strides_of
from samebits.ops.delta.rule import LANES, Schedule
from samebits.ops.launch import Launch, Target, cdiv, next_power_of_2


def plan_launches(
    m: DeltaArgs, heads: Heads, sequences: int, eps: float, pdl: str, schedule: Schedule, target: Target
) -> list[Launch]:
    """`m` describes all the tensors, those that the op makes too."""
    tokens, device = m.qkv.shape[0], m.qkv.device
    config = DeltaConfig(
        *heads,
        inputs=heads.inputs,
        record=heads.record,
        history_rows=next_power_of_2(heads.taps - 1),
        lanes=min(LANES, heads.key_dim),
        query_length=heads.key_dim**-0.5,
        eps=eps,
        fused=schedule.fused,
        tile=schedule.tile,
        columns=schedule.columns,
        in_flight=schedule.in_flight,
        prefetched=schedule.prefetched,
        early=pdl == "early",
        pdl=target.overlaps(pdl),
    )
    constants = (strides_of(m), tokens, sequences, m.matrices.shape[0] if m.matrices else 0, config)

    def by_head(kernel: object, blocks: int, warps: int, registers: int | None) -> Launch:
        grid = (blocks * heads.value_heads,)
        return Launch(kernel, grid, constants, device, target, warps=warps, registers=registers)

    blocks = sequences * heads.value_dim // schedule.columns
    recurrence = by_head(delta_kernel, blocks, schedule.warps, schedule.registers)
    if schedule.fused or not tokens:
        return [recurrence]
    size = schedule.tile_warps, schedule.tile_registers
    records = by_head(delta_records_kernel, tokens // schedule.tile + sequences, *size)
    if m.out is None:
        return [records, recurrence]
    return [records, recurrence, by_head(delta_output_kernel, cdiv(tokens, schedule.tile), *size)]
