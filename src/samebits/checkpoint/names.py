"""Which modules of a checkpoint make up each field of `Weights`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from samebits.models.spec import Latent, Mixture, Spec

MLP = ("gate_proj", "up_proj", "down_proj")
FUSED = ("experts.gate_up_proj", "experts.down_proj")
# Tensors that are accepted and not read. RoPE tables follow from the config, and neither the cache nor the
# experts' inputs take a calibrated scale.
_UNUSED = re.compile(
    r"\.(rotary_emb\.inv_freq|self_attn\.(k|v|kv)_scale|k_proj\.k_scale|v_proj\.v_scale"
    r"|((shared_)?experts?|(in|out)put_linear)\..*(input|activation)_scale)$"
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


class LatentSource(NamedTuple):
    norm: NormSource
    query_norm: NormSource | None
    query: ProjectionSource
    key_value: ProjectionSource


Source = NormSource | VectorSource | ProjectionSource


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

    def layer(self, index: int) -> dict[str, Source]:
        """The source of each field of a `Layer`, but for what `latent` and `experts` give."""
        spec, root = self.spec, self._root(index)
        attention, mlp = f"{root}.self_attn", self._mlp(f"{root}.{self.layouts[0].block}", spec.mlp)
        attended = spec.heads * (spec.latent.value_dim if spec.latent else spec.head_dim)
        return {
            "attention_norm": NormSource(f"{root}.input_layernorm", spec.hidden),
            **(self._compression(attention, spec.latent) if spec.latent else self._attention(attention)),
            "out": ProjectionSource({f"{attention}.o_proj": spec.hidden}, attended, spec.out_bias),
            "mlp_norm": NormSource(f"{root}.post_attention_layernorm", spec.hidden),
            **({} if spec.layers[index].routed else mlp),
        }

    def latent(self, index: int) -> LatentSource | None:
        """What latent attention does between `qkv` and `out`."""
        spec, latent, root = self.spec, self.spec.latent, f"{self._root(index)}.self_attn"
        if latent is None:
            return None
        bottleneck, eps = latent.query_rank, latent.norm_eps
        queries = spec.heads * (latent.key_dim + spec.head_dim - latent.rank)
        expanded = spec.heads * (latent.key_dim + latent.value_dim)
        return LatentSource(
            NormSource(f"{root}.kv_a_layernorm", latent.rank, eps),
            NormSource(f"{root}.q_a_layernorm", bottleneck, eps) if bottleneck else None,
            ProjectionSource(
                {f"{root}.q_b_proj" if bottleneck else f"{root}.q_proj": queries}, bottleneck or spec.hidden
            ),
            ProjectionSource({f"{root}.kv_b_proj": expanded}, latent.rank),
        )

    def experts(self, index: int) -> list[ExpertsSource]:
        """A routed layer's experts in each layout. Other layers have none."""
        mixture = self.spec.mixture
        if mixture is None or not self.spec.layers[index].routed:
            return []
        return [self._experts(f"{self._root(index)}.{x.block}", x, mixture) for x in self.layouts]

    def quantised_alike(self) -> Iterator[list[str]]:
        """The modules that may be quantised, in groups that run as one. Routers never are."""
        for index in range(len(self.spec.layers)):
            sources = [*self.layer(index).values(), *(self.latent(index) or ())]
            for experts in self.experts(index):
                sources += experts.shared.values()
                yield experts.modules
            yield from (list(source.parts) for source in sources if isinstance(source, ProjectionSource))
        yield [self.head_module]

    def _root(self, index: int) -> str:
        return f"{self.prefix}model.layers.{index}"

    def _attention(self, root: str) -> dict[str, Source]:
        spec = self.spec
        q, kv = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        qkv = {f"{root}.q_proj": q, f"{root}.k_proj": kv, f"{root}.v_proj": kv}
        sources: dict[str, Source] = {"qkv": ProjectionSource(qkv, spec.hidden, spec.qkv_bias)}
        for field in ("q_norm", "k_norm") if spec.head_norms else ():
            module = f"{root}.{field}" if spec.head_norms == "learned" else None
            sources[field] = NormSource(module, spec.head_dim)
        if spec.sinks:
            sources["sinks"] = VectorSource(f"{root}.sinks", spec.heads)
        return sources

    def _compression(self, root: str, latent: Latent) -> dict[str, Source]:
        parts = {f"{root}.q_a_proj": latent.query_rank} if latent.query_rank else {}
        parts[f"{root}.kv_a_proj_with_mqa"] = self.spec.head_dim
        return {"qkv": ProjectionSource(parts, self.spec.hidden, self.spec.qkv_bias)}

    def _mlp(self, root: str, width: int, modules: Sequence[str] = MLP) -> dict[str, ProjectionSource]:
        hidden, bias = self.spec.hidden, self.spec.mlp_bias
        gate, up, down = (f"{root}.{module}" for module in modules)
        return {
            "gate_up": ProjectionSource({gate: width, up: width}, hidden, bias),
            "down": ProjectionSource({down: hidden}, width, bias),
        }

    def _experts(self, root: str, layout: Layout, mixture: Mixture) -> ExpertsSource:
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
