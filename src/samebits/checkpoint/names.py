"""Which modules of a checkpoint make up each field of `Weights`."""

from typing import NamedTuple

from samebits.models.spec import Spec

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
# Tensors that are accepted and not read: RoPE tables follow from the config, and the cache is 16-bit.
UNUSED = (
    ".rotary_emb.inv_freq",
    ".self_attn.k_scale",
    ".self_attn.v_scale",
    ".self_attn.kv_scale",
    ".k_proj.k_scale",
    ".v_proj.v_scale",
)


class NormSource(NamedTuple):
    module: str
    width: int


class ProjectionSource(NamedTuple):
    parts: dict[str, int]  # each module and its row count, in the order in which they are stacked
    columns: int
    bias: bool = False


def final_norm(spec: Spec) -> NormSource:
    return NormSource("model.norm", spec.hidden)


def head(spec: Spec) -> ProjectionSource:
    return ProjectionSource({HEAD: spec.vocabulary}, spec.hidden)


def layer(spec: Spec, index: int) -> dict[str, NormSource | ProjectionSource]:
    """The source of each field of a `Layer`."""
    root = f"model.layers.{index}"
    attention, mlp = f"{root}.self_attn", f"{root}.mlp"
    q, kv = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    qkv = {f"{attention}.q_proj": q, f"{attention}.k_proj": kv, f"{attention}.v_proj": kv}
    gate_up = {f"{mlp}.gate_proj": spec.mlp, f"{mlp}.up_proj": spec.mlp}
    head_norms = ("q_norm", "k_norm") if spec.head_norms else ()
    return {
        "attention_norm": NormSource(f"{root}.input_layernorm", spec.hidden),
        "qkv": ProjectionSource(qkv, spec.hidden, spec.qkv_bias),
        "out": ProjectionSource({f"{attention}.o_proj": spec.hidden}, q, spec.out_bias),
        "mlp_norm": NormSource(f"{root}.post_attention_layernorm", spec.hidden),
        "gate_up": ProjectionSource(gate_up, spec.hidden, spec.mlp_bias),
        "down": ProjectionSource({f"{mlp}.down_proj": spec.hidden}, spec.mlp, spec.mlp_bias),
        **{field: NormSource(f"{attention}.{field}", spec.head_dim) for field in head_norms},
    }


def projections(spec: Spec) -> list[ProjectionSource]:
    sources = (source for index in range(len(spec.windows)) for source in layer(spec, index).values())
    return [*(source for source in sources if isinstance(source, ProjectionSource)), head(spec)]
