"""The options that commands share, in groups."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from typing import Annotated, Any, Literal

import torch
import typer

from samebits.llm import LLM
from samebits.sampling_params import FIELDS, SamplingParams


def _engine(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Engine")


Quantize = Annotated[
    Literal["fp8", "fp8-weights", "int4-weights"] | None, _engine("Quantise a 16-bit checkpoint as it loads.")
]
Pack = Annotated[bool, _engine("Keep BF16 weights in 12 bits, with no loss, where that is faster.")]


@dataclass(frozen=True)
class EngineOptions:
    model: Annotated[str, _engine("A Hugging Face Hub id, or a folder.")]
    revision: Annotated[str | None, _engine("A branch, tag or commit on the Hub. By default main.")] = None
    device: Annotated[str | None, _engine("cpu, cuda or cuda:N. By default the GPU, if any.")] = None
    dtype: Annotated[Literal["bfloat16", "float16"] | None, _engine("By default the checkpoint's.")] = None
    kv_dtype: Annotated[Literal["fp8", "int8"] | None, _engine("Store the cache in 8 bits.")] = None
    quantize: Quantize = None
    speculate: Annotated[
        str | None, _engine("auto by default, or self, lookup, off, a Hub id or a folder.")
    ] = None
    max_batch: Annotated[int | None, _engine("Samples that run at once. By default up to 256.")] = None
    cache_tokens: Annotated[int | None, _engine("The cache's size. By default from free memory.")] = None
    prefix_cache: Annotated[bool, _engine("Reuse the cache of prompts that start alike.")] = True
    graphs: Annotated[bool, _engine("Run decode steps as CUDA graphs.")] = True
    pack: Pack = True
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


def _add_settings(group: type) -> type:
    """Give a class a field for each sampling setting that has an option."""
    annotations = {}
    for name, field in FIELDS.items():
        if field.option:
            kind = field.annotation
            reading: dict[str, Any] = {}
            if name == "stop":
                kind = list[str]
            elif name in ("logit_bias", "json_schema"):
                kind, reading = dict, {"parser": _json, "metavar": "JSON"}
            option = typer.Option(help=field.option, rich_help_panel="Sampling", **reading)
            annotations[name] = Annotated[kind | None, option]
            setattr(group, name, None)
    group.__annotations__ = annotations
    return group


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise typer.BadParameter(f"it is not JSON: {error}") from None


@dataclass(frozen=True)
@_add_settings
class SamplingOptions:
    """An option that was not given is None."""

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
