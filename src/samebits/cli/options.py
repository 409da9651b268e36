"""The options that commands share, in groups."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from typing import Annotated, Any, Literal

import torch
import typer

from samebits.engine.request import SamplingParams
from samebits.llm import LLM


def _engine(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Engine")


def _sampling(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Sampling")


Quantize = Annotated[
    Literal["fp8", "fp8-weights"] | None, _engine("Quantise a 16-bit checkpoint as it loads.")
]


@dataclass(frozen=True)
class EngineOptions:
    model: Annotated[str, _engine("A Hugging Face Hub id, or a folder.")]
    revision: Annotated[str | None, _engine("A branch, tag or commit on the Hub. By default main.")] = None
    device: Annotated[str | None, _engine("cpu, cuda or cuda:N. By default the GPU, if any.")] = None
    dtype: Annotated[Literal["bfloat16", "float16"] | None, _engine("By default the checkpoint's.")] = None
    kv_dtype: Annotated[Literal["fp8", "int8"] | None, _engine("Store the cache in 8 bits.")] = None
    quantize: Quantize = None
    speculate: Annotated[str | None, _engine("off, auto, or a draft model's Hub id or folder.")] = None
    max_batch: Annotated[int | None, _engine("Samples that run at once. By default up to 256.")] = None
    cache_tokens: Annotated[int | None, _engine("The cache's size. By default from free memory.")] = None
    prefix_cache: Annotated[bool, _engine("Reuse the cache of prompts that start alike.")] = True
    graphs: Annotated[bool, _engine("Run each decode step as one CUDA graph.")] = True
    date: Annotated[
        str | None, _engine("What chat templates are told: today or YYYY-MM-DD. By default a fixed day.")
    ] = None

    def keywords(self) -> dict[str, Any]:
        """For `LLM`, which has the defaults of those that were not given."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        if self.dtype:
            given["dtype"] = getattr(torch, self.dtype)
        if self.speculate == "off":
            given["speculate"] = False
        return given

    def load(self, samples: int = 256) -> LLM:
        """An engine for so many `samples` at once. A smaller batch starts sooner and takes less memory."""
        return LLM(**{"max_batch": min(samples, 256), **self.keywords()})


@dataclass(frozen=True)
class SamplingOptions:
    """An option that was not given is None."""

    max_tokens: Annotated[
        int | None, _sampling(f"The most tokens to add. By default {SamplingParams.max_tokens}.")
    ] = None
    temperature: Annotated[
        float | None, _sampling("0 is greedy, which is the default unless chat's model has its own.")
    ] = None
    top_k: Annotated[int | None, _sampling("Keep this many of the likeliest tokens; 0 keeps all.")] = None
    top_p: Annotated[float | None, _sampling("Keep the likeliest tokens up to this mass.")] = None
    min_p: Annotated[float | None, _sampling("Keep tokens at least this likely, beside the best.")] = None
    seed: Annotated[int | None, _sampling("Drawn, and shown, if not given.")] = None
    stop: Annotated[list[str] | None, _sampling("End before this text. Repeatable.")] = None

    def params(self, **defaults: Any) -> SamplingParams:
        """Options that were not given come from `defaults`, or else from `SamplingParams`."""
        given = {name: value for name, value in asdict(self).items() if value not in (None, [])}
        return SamplingParams(**defaults | given)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each argument that is a dataclass, and hand the command the dataclass."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [field for name, p in own.items() for field in fields.get(name, {name: p}).values()]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        made = {name: group(**{f: given.pop(f) for f in fields[name]}) for name, group in groups.items()}
        command(**given, **made)

    signature = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])
    vars(run)["__signature__"] = signature
    run.__annotations__ = {p.name: p.annotation for p in flat}
    return run
