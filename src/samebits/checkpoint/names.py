"""Which modules of a checkpoint make up each field of `Weights`.

A layer's weights are described by a tree of sources with the same fields, which loading and `update_weights`
both walk. A new kind of mixer needs only a function that names its tensors, and an entry in `_MIXERS`.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from samebits.models.layers.attention import AttentionSpec, AttentionWeights
from samebits.models.layers.latent import LatentSpec, LatentWeights
from samebits.models.layers.mixture import MixtureSpec
from samebits.models.layers.mlp import MlpSpec, MlpWeights
from samebits.models.spec import Layer, Spec

MLP = ("gate_proj", "up_proj", "down_proj")
FUSED = ("experts.gate_up_proj", "experts.down_proj")
# Tensors that are accepted and not read. RoPE tables follow from the config, as do the shapes of packed
# weights. The cache, the experts' inputs and the inputs of NVFP4 weights take no calibrated scale.
_UNUSED = re.compile(
    r"\.(rotary_emb\.inv_freq|self_attn\.(k|v|kv)_scale|k_proj\.k_scale|v_proj\.v_scale"
    r"|weight_shape|input_global_scale|((shared_)?experts?|(in|out)put_linear)\..*(input|activation)_scale)$"
)


class Layout(NamedTuple):
    """One way to store a layer's MLP or experts. The other names are within `block`."""

    block: str = "mlp"
    router: str = "gate"
    # The gate, up and down modules of each expert, or the two tensors that hold those of all experts.
    experts: tuple[str, ...] = MLP
    shared: str = "shared_experts"
    transposed: bool = False  # the two tensors are [E, K, N]
    interleaved: bool = False  # their gate and up rows alternate


class NormSource(NamedTuple):
    module: str | None  # None for weights of 1
    width: int
    eps: float | None = None  # if it is not the model's


class VectorSource(NamedTuple):
    """A tensor that is kept in float32."""

    name: str
    width: int


class ProjectionSource(NamedTuple):
    parts: dict[str, int]  # each module and its row count, in the order in which they are stacked
    columns: int
    bias: bool = False


class FusedSource(NamedTuple):
    """One tensor with a projection for each expert."""

    name: str
    experts: int
    parts: tuple[int, ...]  # the row counts of gate and up, or of down
    columns: int
    bias: bool
    transposed: bool
    interleaved: bool


class ExpertsSource(NamedTuple):
    first_tensor: str  # which tells the layouts apart
    modules: list[str]  # whose scheme is that of all the routed experts
    router: ProjectionSource
    choice_bias: VectorSource | None
    gate_up: FusedSource | Sequence[ProjectionSource]
    down: FusedSource | Sequence[ProjectionSource]
    shared: dict[str, ProjectionSource]  # gate_up and down, if there are shared experts


class MixtureSource(NamedTuple):
    spec: MixtureSpec
    layouts: list[ExpertsSource]  # any of which a checkpoint may use


class AbsorbedSource(NamedTuple):
    """Latent attention's projection to keys and values, which is split into matrices for each head."""

    spec: LatentSpec
    key_value: ProjectionSource


class RecordSource(NamedTuple):
    """A record of weights, such as a `Layer`, and the source of each of its fields."""

    record: Callable[..., Any]
    fields: Mapping[str, "Source | RecordSource"]

    def leaves(self, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], "Source"]]:
        """Each source in the tree, with the fields that lead to it."""
        for field, source in self.fields.items():
            if isinstance(source, RecordSource):
                yield from source.leaves((*path, field))
            else:
                yield (*path, field), source


Source = NormSource | VectorSource | ProjectionSource | AbsorbedSource | MixtureSource


def _attention(spec: AttentionSpec, layer: str, hidden: int) -> RecordSource:
    root, q, kv = f"{layer}.self_attn", spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    qkv = {f"{root}.q_proj": q, f"{root}.k_proj": kv, f"{root}.v_proj": kv}
    fields: dict[str, Source] = {"qkv": ProjectionSource(qkv, hidden, spec.qkv_bias)}
    for field in ("q_norm", "k_norm") if spec.head_norms else ():
        module = f"{root}.{field}" if spec.head_norms == "learned" else None
        fields[field] = NormSource(module, spec.head_dim)
    if spec.sinks:
        fields["sinks"] = VectorSource(f"{root}.sinks", spec.heads)
    fields["out"] = ProjectionSource({f"{root}.o_proj": hidden}, q, spec.out_bias)
    return RecordSource(AttentionWeights, fields)


def _latent(spec: LatentSpec, layer: str, hidden: int) -> RecordSource:
    root, bottleneck = f"{layer}.self_attn", spec.query_rank
    compress = {f"{root}.q_a_proj": bottleneck} if bottleneck else {}
    compress[f"{root}.kv_a_proj_with_mqa"] = spec.cache.width
    query = {f"{root}.{'q_b_proj' if bottleneck else 'q_proj'}": spec.heads * (spec.key_dim + spec.rope_dim)}
    key_value = {f"{root}.kv_b_proj": spec.heads * (spec.key_dim + spec.value_dim)}
    fields: dict[str, Source] = {
        "compress": ProjectionSource(compress, hidden, spec.bias),
        "latent_norm": NormSource(f"{root}.kv_a_layernorm", spec.rank, spec.norm_eps),
        "query": ProjectionSource(query, bottleneck or hidden),
        "absorbed": AbsorbedSource(spec, ProjectionSource(key_value, spec.rank)),
        "out": ProjectionSource({f"{root}.o_proj": hidden}, spec.heads * spec.value_dim, spec.bias),
    }
    if bottleneck:
        fields["query_norm"] = NormSource(f"{root}.q_a_layernorm", bottleneck, spec.norm_eps)
    return RecordSource(LatentWeights, fields)


_MIXERS: dict[type, Callable[[Any, str, int], RecordSource]] = {
    AttentionSpec: _attention,
    LatentSpec: _latent,
}


@dataclass(frozen=True)
class Names:
    spec: Spec
    layouts: tuple[Layout, ...]  # any of which a checkpoint may use
    prefix: str = ""
    skipped: tuple[str, ...] = ()  # the starts of the names in modules that a decoder does not run

    @property
    def embedding_module(self) -> str:
        return f"{self.prefix}model.embed_tokens"

    @property
    def head_module(self) -> str:
        return f"{self.prefix}lm_head"

    def is_unused(self, tensor: str) -> bool:
        return tensor.startswith(self.skipped) or _UNUSED.search(tensor) is not None

    def final_norm(self) -> NormSource:
        return NormSource(f"{self.prefix}model.norm", self.spec.hidden)

    def head(self) -> ProjectionSource:
        return ProjectionSource({self.head_module: self.spec.vocabulary}, self.spec.hidden)

    def layer(self, index: int) -> RecordSource:
        (mixer, mlp), hidden = self.spec.layers[index], self.spec.hidden
        root = f"{self.prefix}model.layers.{index}"
        fields: dict[str, Source | RecordSource] = {
            "mixer_norm": NormSource(f"{root}.input_layernorm", hidden),
            "mixer": _MIXERS[type(mixer)](mixer, root, hidden),
            "mlp_norm": NormSource(f"{root}.post_attention_layernorm", hidden),
        }
        if isinstance(mlp, MixtureSpec):
            layouts = [self._experts(f"{root}.{layout.block}", layout, mlp) for layout in self.layouts]
            fields["mlp"] = MixtureSource(mlp, layouts)
        else:
            assert isinstance(mlp, MlpSpec)
            projections = self._mlp(f"{root}.{self.layouts[0].block}", mlp.width, bias=mlp.bias)
            fields["mlp"] = RecordSource(MlpWeights, projections)
        return RecordSource(Layer, fields)

    def quantised_alike(self) -> Iterator[list[str]]:
        """The modules that may be quantised, in groups that run as one. Routers never are."""
        for index in range(len(self.spec.layers)):
            for _, source in self.layer(index).leaves():
                if isinstance(source, ProjectionSource):
                    yield list(source.parts)
                elif isinstance(source, AbsorbedSource):
                    yield list(source.key_value.parts)
                elif isinstance(source, MixtureSource):
                    for experts in source.layouts:
                        yield experts.modules
                        yield from (list(shared.parts) for shared in experts.shared.values())
        yield [self.head_module]

    def _mlp(
        self, root: str, width: int, modules: Sequence[str] = MLP, bias: bool = False
    ) -> dict[str, ProjectionSource]:
        hidden = self.spec.hidden
        gate, up, down = (f"{root}.{module}" for module in modules)
        return {
            "gate_up": ProjectionSource({gate: width, up: width}, hidden, bias),
            "down": ProjectionSource({down: hidden}, width, bias),
        }

    def _experts(self, root: str, layout: Layout, mixture: MixtureSpec) -> ExpertsSource:
        count, width, hidden, bias = mixture.experts, mixture.width, self.spec.hidden, mixture.bias
        gate_up: FusedSource | list[ProjectionSource]
        down: FusedSource | list[ProjectionSource]
        if len(layout.experts) == len(FUSED):
            first, second = (f"{root}.{name}" for name in layout.experts)
            modules, transposed = [f"{root}.experts"], layout.transposed
            gate_up = FusedSource(first, count, (width, width), hidden, bias, transposed, layout.interleaved)
            down = FusedSource(second, count, (hidden,), width, bias, transposed, False)
        else:
            modules = [f"{root}.experts.0.{module}" for module in layout.experts]
            first = f"{modules[0]}.weight"
            each = [self._mlp(f"{root}.experts.{i}", width, layout.experts) for i in range(count)]
            gate_up, down = [mlp["gate_up"] for mlp in each], [mlp["down"] for mlp in each]
        router = f"{root}.{layout.router}"
        return ExpertsSource(
            first,
            modules,
            ProjectionSource({router: count}, hidden, bias),
            VectorSource(f"{router}.e_score_correction_bias", count) if mixture.choice_bias else None,
            gate_up,
            down,
            self._mlp(f"{root}.{layout.shared}", mixture.shared * width) if mixture.shared else {},
        )
