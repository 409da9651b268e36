"""The suites that take no model, by name. Each is imported only when it is asked for."""

import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

from samebits.bench.report import Measurement

Suite = Callable[..., Iterator[Measurement]]

# Each one's module in this package, and its function.
SUITES = {
    "linear": "linear:decode_suite",
    "linear-batch": "linear:batch_suite",
    "linear-formats": "linear:formats_suite",
    "linear-unseen": "linear:unseen_suite",
    "linear-packed": "linear:packed_suite",
    "linear-packed-batch": "linear:packed_batch_suite",
    "linear-packed-unseen": "linear:packed_unseen_suite",
    "linear-int4": "linear:int4_suite",
    "linear-fp4": "linear:fp4_suite",
    "linear-4bit-unseen": "linear:four_bit_unseen_suite",
    "attention": "attention:decode_suite",
    "attention-prefill": "attention:prefill_suite",
    "attention-sharing": "attention:sharing_suite",
    "attention-unseen": "attention:unseen_suite",
    "merge": "attention:merge_suite",
    "delta-rule": "delta:delta_suite",
    "routing": "experts:routing_suite",
    "experts": "experts:experts_suite",
    "experts-packed": "experts:packed_suite",
    "experts-4bit": "experts:four_bit_suite",
    "sampling": "sampling:sampling_suite",
    "penalties": "penalties:penalties_suite",
    "grammar": "grammars:grammar_suite",
    "tensor-parallel": "tensor_parallel:tensor_parallel_suite",
    "host": "host:host_suite",
    "draft-step": "speculation:draft_step_suite",
    "futile-drafts": "speculation:futile_suite",
    "speculation": "speculation:speculation_suite",
    "acceptance": "acceptance:acceptance_suite",
    "default-settings": "default_settings:default_settings_suite",
    "trained-drafters": "trained_drafters:trained_suite",
    "transformers": "patched:transformers_suite",
    "training": "training:training_suite",
    "server": "server:server_suite",
    "serving": "serving:serving_suite",
    "long-prompts": "long_prompts:long_prompts_suite",
    "sizes": "sizes:sizes_suite",
    "cpu": "cpu:cpu_suite",
}
WITHOUT_GPU = {"cpu"}
# These also take the keywords for vLLM.
WITH_VLLM = {"serving", "long-prompts", "sizes"}


def load(name: str) -> Suite:
    try:
        return pkgutil.resolve_name(f"{__package__}.{SUITES[name]}")
    except ModuleNotFoundError as error:
        raise ValueError(
            f"suite {name} needs {error.name}, which pip install 'samebits[bench]' adds"
        ) from error


def run(name: str, vllm_options: dict[str, Any]) -> Iterator[Measurement]:
    suite = load(name)
    return suite(name, vllm_options) if name in WITH_VLLM else suite(name)
