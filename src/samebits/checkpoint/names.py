"""Which modules of a checkpoint make up each field of `Weights`.

A layer's weights are described by a tree of sources with the same fields, which loading and `update_weights`
both walk. A new kind of mixer needs only a function that names its tensors, and an entry in `_MIXERS`.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from samebits.checkpoint.multimodal import Nesting
from samebits.models.layers.attention import AttentionSpec, AttentionWeights
from samebits.models.layers.delta import DeltaSpec, DeltaWeights
from samebits.models.layers.gemma import BranchWeights, GemmaSpec, GemmaWeights, PerLayerWeights
from samebits.models.layers.latent import LatentSpec, LatentWeights
from samebits.models.layers.mixture import MixtureSpec
from samebits.models.layers.mlp import MlpSpec, MlpWeights
from samebits.models.spec import FeedForwardSpec, Layer, PerLayerEmbedding, Spec
from samebits.operands import Norm

MLP = ("gate_proj", "up_proj", "down_proj")
FUSED = ("experts.gate_up_proj", "experts.down_proj")
# Tensors that are accepted and not read. RoPE tables follow from the config, as do the shapes of packed
# weights. The cache, the experts' inputs and the inputs of NVFP4 weights take no calibrated scale.
_UNUSED = re.compile(
    r"\.(rotary_emb\.inv_freq|self_attn\.(k|v|kv)_scale|k_proj\.k_scale|v_proj\.v_scale"
    r"|weight_shape|input_global_scale|((shared_)?experts?|(in|out)put_linear)\..*(input|activation)_scale)$"
)


class Layout(NamedTuple):
    """One way to store a layer's matrices. Those of its MLP or its experts are within `block`."""

    block: str = "mlp"
    router: str = "gate"
    # The gate, up and down modules of each expert, or the two tensors that hold those of all experts.
    experts: tuple[str, ...] = MLP
    shared: str = "shared_experts"
    transposed: bool = False  # the two tensors are [E, K, N]
    interleaved: bool = False  # their gate and up rows alternate
    # The gate, up and down modules of a plain MLP, or one module for the first two and then down.
    mlp: tuple[str, ...] = MLP
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # or one module for all three


class NormSource(NamedTuple):
    module: str | None  # None for weights of 1
    width: int
    eps: float | None = None  # if it is not the model's
    offset: float = 0.0
    factor: float = 1.0
    leaf: str = "weight"  # the tensor's name within the module

    def as_norm(self, stored: torch.Tensor, model_eps: float) -> Norm:
        """The norm whose stored weights, in the model's type, are `stored`."""
        # In 16 bits, adding the offset would round away most of a small weight.
        weight = stored.float() + self.offset if self.offset else stored
        return Norm(weight if self.factor == 1 else weight.float() * self.factor, self.eps or model_eps)


class VectorSource(NamedTuple):
    """A small tensor, which is kept in float32 unless it is `rounded` to the model's type."""

    name: str
    width: int
    columns: int | None = None  # if it is a matrix
    rounded: bool = False


class ProjectionSource(NamedTuple):
    parts: dict[str, int]  # each module and its row count, in the order in which they are stacked
    columns: int
    bias: bool = False
    sensitive: bool = False  # `quantize` leaves it in 16 bits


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

    def plus(self, **fields: "Source") -> "RecordSource":
        return self._replace(fields={**self.fields, **fields})

    def leaves(self, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], "Source"]]:
        """Each source in the tree, with the fields that lead to it."""
        for field, source in self.fields.items():
            if isinstance(source, RecordSource):
                yield from source.leaves((*path, field))
            else:
                yield (*path, field), source


Source = NormSource | VectorSource | ProjectionSource | AbsorbedSource | MixtureSource


def _parts(root: str, modules: Sequence[str], *rows: int) -> dict[str, int]:
    """The modules of a stacked matrix and their row counts. A lone module holds all the rows."""
    counts = [sum(rows)] if len(modules) == 1 else rows
    return {f"{root}.{module}": count for module, count in zip(modules, counts, strict=True)}


def _attention(spec: AttentionSpec, layer: str, names: "Names") -> RecordSource:
    root, q, kv = f"{layer}.self_attn", spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    hidden, rows = names.spec.hidden, [spec.query_columns] + [kv] * spec.kv_parts
    qkv = _parts(root, names.layouts[0].qkv[: len(rows)], *rows)
    fields: dict[str, Source] = {"qkv": ProjectionSource(qkv, hidden, spec.qkv_bias)}
    for field, width in (("q_norm", q), ("k_norm", kv))[: len(rows)]:
        if spec.head_norms == "unit":
            fields[field] = NormSource(None, spec.head_dim)
        elif spec.head_norms or spec.joint_norms:
            fields[field] = names.norm(f"{root}.{field}", width if spec.joint_norms else spec.head_dim)
    if spec.value_norms and spec.kv_parts:
        fields["v_norm"] = NormSource(None, spec.head_dim)
    if spec.sinks:
        fields["sinks"] = VectorSource(f"{root}.sinks", spec.heads)
    fields["out"] = ProjectionSource({f"{root}.o_proj": hidden}, q, spec.out_bias)
    return RecordSource(AttentionWeights, fields)


def _latent(spec: LatentSpec, layer: str, names: "Names") -> RecordSource:
    root, hidden, bottleneck = f"{layer}.self_attn", names.spec.hidden, spec.query_rank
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


def _delta(spec: DeltaSpec, layer: str, names: "Names") -> RecordSource:
    root, hidden, heads = f"{layer}.linear_attn", names.spec.hidden, spec.state
    channels, values, *small = heads.widths
    wide = _parts(root, ("in_proj_qkv", "in_proj_z"), channels, values)
    rates = _parts(root, ("in_proj_b", "in_proj_a"), *small)
    # Checkpoints have A_log in float32. transformers rounds it, and `patch` must see the same values.
    fields: dict[str, Source] = {
        "inputs": ProjectionSource(wide if names.quantised else wide | rates, hidden),
        "conv": VectorSource(f"{root}.conv1d.weight", channels, heads.taps, rounded=True),
        "a_log": VectorSource(f"{root}.A_log", heads.value_heads, rounded=True),
        "dt_bias": VectorSource(f"{root}.dt_bias", heads.value_heads, rounded=True),
        "norm": NormSource(f"{root}.norm", heads.value_dim),
        "out": ProjectionSource({f"{root}.out_proj": hidden}, values),
    }
    if names.quantised:
        fields["rates"] = ProjectionSource(rates, hidden, sensitive=True)
    return RecordSource(DeltaWeights, fields)


_MIXERS: dict[type, Callable[[Any, str, "Names"], RecordSource]] = {
    AttentionSpec: _attention,
    LatentSpec: _latent,
    DeltaSpec: _delta,
}


@dataclass(frozen=True)
class Names:
    spec: Spec
    layouts: tuple[Layout, ...]  # any of which a checkpoint may use
    nesting: Nesting
    skipped: tuple[str, ...] = ()  # the starts of the names in modules that a decoder does not run
    quantised: bool = False  # some matrices are, so those that usually are not must be kept apart from them

    @property
    def prefix(self) -> str:
        return self.nesting.prefix

    @property
    def embedding_module(self) -> str:
        return f"{self.prefix}model.embed_tokens"

    @property
    def head_module(self) -> str:
        return f"{self.prefix}lm_head"

    def is_unused(self, tensor: str) -> bool:
        return tensor.startswith(self.skipped + self.nesting.skipped) or _UNUSED.search(tensor) is not None

    def norm(self, module: str, width: int | None = None) -> NormSource:
        """By default it is as wide as the residual stream."""
        return NormSource(module, width or self.spec.hidden, offset=self.spec.norm_offset)

    def final_norm(self) -> NormSource:
        return self.norm(f"{self.prefix}model.norm")

    def head(self) -> ProjectionSource:
        return ProjectionSource({self.head_module: self.spec.vocabulary}, self.spec.hidden)

    def per_layer(self) -> RecordSource | None:
        """That of the per-layer embeddings, if the model has those."""
        spec, root = self.spec, f"{self.prefix}model"
        if not (columns := len(spec.layers) * spec.per_layer_width):
            return None
        norm = NormSource(f"{root}.per_layer_projection_norm", spec.per_layer_width, spec.per_layer_eps)
        fields: dict[str, Source] = {
            "table": VectorSource(
                f"{root}.embed_tokens_per_layer.weight", spec.vocabulary, columns, rounded=True
            ),
            "projection": ProjectionSource({f"{root}.per_layer_model_projection": columns}, spec.hidden),
            "norm": norm,
        }
        return RecordSource(PerLayerEmbedding, fields)

    def layer(self, index: int) -> RecordSource:
        spec, root = self.spec.layers[index], f"{self.prefix}model.layers.{index}"
        mixer, mlp = _MIXERS[type(spec.mixer)](spec.mixer, root, self), self._feed_forward(spec.mlp, root)
        # The norm of this name is on the mixer's output if that has one, and otherwise on the MLP's input.
        mlp_norm = after_mixer = self.norm(f"{root}.post_attention_layernorm")
        if self.spec.output_norms:
            assert isinstance(mlp, RecordSource)
            mixer, mlp_norm = mixer.plus(out_norm=after_mixer), self.norm(f"{root}.pre_feedforward_layernorm")
            mlp = mlp.plus(out_norm=self.norm(f"{root}.post_feedforward_layernorm"))
        if not self.spec.input_norms:
            return RecordSource(partial(Layer, mixer_norm=None, mlp_norm=None), {"mixer": mixer, "mlp": mlp})
        mixer_norm = self.norm(f"{root}.input_layernorm")
        return RecordSource(
            Layer, {"mixer_norm": mixer_norm, "mixer": mixer, "mlp_norm": mlp_norm, "mlp": mlp}
        )

    def quantised_alike(self) -> Iterator[list[str]]:
        """The modules that may be quantised, in groups that run as one. Routers never are."""
        for record in filter(None, (*map(self.layer, range(len(self.spec.layers))), self.per_layer())):
            for _, source in record.leaves():
                if isinstance(source, ProjectionSource):
                    yield list(source.parts)
                elif isinstance(source, AbsorbedSource):
                    yield list(source.key_value.parts)
                elif isinstance(source, MixtureSource):
                    for experts in source.layouts:
                        yield experts.modules
                        yield from (list(shared.parts) for shared in experts.shared.values())
        yield [self.head_module]

    def _feed_forward(self, mlp: FeedForwardSpec, layer: str) -> MixtureSource | RecordSource:
        if isinstance(mlp, MixtureSpec):
            return MixtureSource(mlp, [self._experts(f"{layer}.{x.block}", x, mlp) for x in self.layouts])
        if isinstance(mlp, GemmaSpec):
            return self._gemma(mlp, layer)
        assert isinstance(mlp, MlpSpec)
        layout = self.layouts[0]
        return RecordSource(MlpWeights, self._mlp(f"{layer}.{layout.block}", mlp.width, layout.mlp, mlp.bias))

    def _gemma(self, spec: GemmaSpec, layer: str) -> RecordSource:
        hidden, width = self.spec.hidden, self.spec.per_layer_width
        fields: dict[str, Source | RecordSource] = {
            **self._mlp(f"{layer}.mlp", spec.mlp.width),
            "scale": VectorSource(f"{layer}.layer_scalar", 1, rounded=True),
        }
        if mixture := spec.mixture:
            branch: dict[str, Source] = {
                "router_norm": NormSource(f"{layer}.router", hidden, factor=hidden**-0.5, leaf="scale"),
                "experts_norm": self.norm(f"{layer}.pre_feedforward_layernorm_2"),
                "experts": MixtureSource(mixture, [self._experts(layer, x, mixture) for x in self.layouts]),
                "expert_scales": VectorSource(
                    f"{layer}.router.per_expert_scale", mixture.experts, rounded=True
                ),
                "after_mlp": self.norm(f"{layer}.post_feedforward_layernorm_1"),
                "after_experts": self.norm(f"{layer}.post_feedforward_layernorm_2"),
            }
            fields["branch"] = RecordSource(BranchWeights, branch)
        if width:
            own: dict[str, Source] = {
                "gate": ProjectionSource({f"{layer}.per_layer_input_gate": width}, hidden),
                "out": ProjectionSource({f"{layer}.per_layer_projection": hidden}, width),
                "out_norm": self.norm(f"{layer}.post_per_layer_input_norm"),
            }
            fields["per_layer"] = RecordSource(PerLayerWeights, own)
        return RecordSource(GemmaWeights, fields)

    def _mlp(
        self, root: str, width: int, modules: Sequence[str] = MLP, bias: bool = False
    ) -> dict[str, ProjectionSource]:
        hidden, (*gate_up, down) = self.spec.hidden, modules
        return {
            "gate_up": ProjectionSource(_parts(root, gate_up, width, width), hidden, bias),
            "down": ProjectionSource({f"{root}.{down}": hidden}, width, bias),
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
        shared_gate = {f"{root}.{layout.shared}_gate": 1} if mixture.shared_gate else {}
        return ExpertsSource(
            first,
            modules,
            ProjectionSource({router: count} | shared_gate, hidden, bias),
            VectorSource(f"{router}.e_score_correction_bias", count) if mixture.choice_bias else None,
            gate_up,
            down,
            self._mlp(f"{root}.{layout.shared}", mixture.shared * width) if mixture.shared else {},
        )
