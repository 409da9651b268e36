"""`LLM`: a checkpoint on a device, with text or token ids in and out."""

import operator
import os
import secrets
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch

from samebits.engine.engine import Engine
from samebits.engine.request import Completion, Request, SamplingParams
from samebits.models.cache import KV_DTYPES
from samebits.numerics import fingerprint
from samebits.ops.checks import need_choice
from samebits.settings import check_size

if TYPE_CHECKING:
    from samebits.checkpoint import Checkpoint

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


def pick_device(device: torch.device | str | None) -> torch.device:
    """The device asked for, or else the GPU if there is one."""
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ValueError(f'device is {device!r}; it must be "cpu", "cuda" or "cuda:N"') from None
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {chosen}, but torch sees {torch.cuda.device_count()} GPUs")
    return chosen


def _is_message(message: Any) -> bool:
    """A call of tools may have no content."""
    if not isinstance(message, Mapping) or "role" not in message:
        return False
    return isinstance(message.get("content"), str) or "tool_calls" in message


class LLM:
    """A Hugging Face checkpoint, by Hub id or folder, whose results do not depend on how they are batched.

    `kv_dtype` is "fp8" or "int8", and `quantize` is "fp8" or "fp8-weights". Up to `max_batch` prompts run at
    once, in a cache of `cache_tokens` tokens that by default is sized from the free memory. On a GPU every
    kernel is compiled here, and each decode step is one CUDA graph unless `graphs` is off.
    """

    def __init__(
        self,
        model: "str | os.PathLike[str] | Checkpoint",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        kv_dtype: str | None = None,
        quantize: str | None = None,
        *,
        max_batch: int = 256,
        cache_tokens: int | None = None,
        graphs: bool = True,
    ) -> None:
        # This imports transformers, which a user of the ops alone does not need.
        from samebits import checkpoint

        check_size("max_batch", max_batch)
        if cache_tokens is not None:
            check_size("cache_tokens", cache_tokens)
        need_choice("kv_dtype", kv_dtype, (None, *KV_DTYPES))
        if isinstance(model, checkpoint.Checkpoint):
            if device or dtype or quantize:
                raise ValueError("model is already loaded; device, dtype and quantize apply only as it loads")
            device = model.weights.embedding.device
        self.device = pick_device(device)
        # This refuses a device that the kernels cannot use, before any weights load.
        self.fingerprint = fingerprint(self.device)
        if not isinstance(model, checkpoint.Checkpoint):
            model = checkpoint.load(model, self.device, dtype, quantize)
        self.tokenizer: Any = model.tokenizer
        self.spec, self._stop_tokens = model.spec, model.stop_tokens
        stored = KV_DTYPES[kv_dtype] if kv_dtype else model.weights.embedding.dtype
        with torch.inference_mode():
            self.engine = Engine(model.spec, model.weights, max_batch, cache_tokens, graphs, stored)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its continuation can have: the model's limit, or the cache's."""
        return self.engine.context

    def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Completion]:
        """Continue each prompt, a string or a list of token ids, under one `params` or one for each."""
        lists = self._token_lists("prompts", prompts, room=1)
        each = [params or SamplingParams()] * len(lists) if not isinstance(params, Sequence) else params
        if not all(isinstance(p, SamplingParams) for p in each):
            raise TypeError(f"params is {params!r}; it must be a samebits.SamplingParams or a list of them")
        if len(each) != len(lists):
            raise ValueError(
                f"params has {len(each)} entries; it must have one for each of {len(lists)} prompts"
            )
        requests = [
            Request(
                prompt,
                p,
                budget=min(p.max_tokens, self.context - len(prompt)),
                seed=secrets.randbits(53) if p.seed is None else p.seed,
                stops=frozenset(p.stop_token_ids).union(() if p.ignore_eos else self._stop_tokens),
            )
            for prompt, p in zip(lists, each, strict=True)
        ]
        self.engine.run(requests)
        return [self._completion(request) for request in requests]

    def chat(
        self, conversations: Conversation | Sequence[Conversation], params: Params = None, **template: Any
    ) -> list[Completion]:
        """Answer each list of {"role", "content"} messages. Other keywords go to the chat template."""
        if getattr(self.tokenizer, "chat_template", None) is None:
            raise ValueError("this checkpoint has no chat template; use generate")
        batch: Any = (
            [conversations] if conversations and isinstance(conversations[0], Mapping) else conversations
        )
        for index, messages in enumerate(batch):
            if not messages or not all(map(_is_message, messages)):
                raise ValueError(
                    f'conversations[{index}] must list messages with a "role" and a text "content"'
                )
        options = {"add_generation_prompt": True, **template, "tokenize": False}
        texts = [self.tokenizer.apply_chat_template(messages, **options) for messages in batch]
        return self.generate(
            [self._encode(f"conversations[{i}]", text, False) for i, text in enumerate(texts)], params
        )

    def score(
        self, token_id_lists: Prompt | Sequence[Prompt], *, temperature: float | None = None
    ) -> list[list[float]]:
        """For each list, the log-probability of every token after the first, as `generate` reports it.

        Give the `temperature` to match a generation whose log-probabilities were `tempered`.
        """
        params = SamplingParams(temperature=temperature or 0.0)
        requests = [
            Request(ids, params, 0) for ids in self._token_lists("token_id_lists", token_id_lists, room=0)
        ]
        self.engine.run([request for request in requests if request.inputs])
        return [request.logprobs for request in requests]

    def _token_lists(self, name: str, prompts: Any, room: int) -> list[list[int]]:
        """Check every prompt before any runs. Each must leave `room` in the context."""
        prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
        if not isinstance(prompts, Sequence):
            raise TypeError(f"{name} is a {type(prompts).__name__}; it must be a list")
        if isinstance(prompts, str) or (prompts and isinstance(prompts[0], Integral)):
            prompts = [prompts]
        return [
            self._token_list(f"{name}[{i}]", prompt, self.context - room) for i, prompt in enumerate(prompts)
        ]

    def _token_list(self, name: str, prompt: Any, limit: int) -> list[int]:
        if isinstance(prompt, str):
            prompt = self._encode(name, prompt, True)
        if isinstance(prompt, bytes | bytearray):
            raise TypeError(f"{name} is bytes; decode it to a string, or pass a list of token ids")
        try:
            ids = list(map(operator.index, prompt))
        except TypeError:
            raise TypeError(f"{name} must be a string or a list of integer token ids") from None
        if not 0 < len(ids) <= limit:
            raise ValueError(
                f"{name} has {len(ids)} tokens; it must have from 1 to {limit} (context {self.context})"
            )
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.spec.vocabulary:
                raise ValueError(
                    f"{name} holds token id {token}; it must be from 0 to {self.spec.vocabulary - 1}"
                )
        return ids

    def _encode(self, name: str, text: str, special: bool) -> list[int]:
        if self.tokenizer is None:
            raise ValueError(f"{name} is a string, but this checkpoint has no tokenizer; pass token ids")
        text.encode()  # names a lone surrogate, which the tokenizer would not
        options = {"add_special_tokens": special, "verbose": False}
        # Tokenizing is slow, so a huge text is judged by its start.
        start = text[: 16 * self.context]
        if len(start) < len(text) and len(self.tokenizer.encode(start, **options)) > 2 * self.context:
            raise ValueError(
                f"{name} has {len(text)} characters, far past the context of {self.context} tokens"
            )
        return self.tokenizer.encode(text, **options)

    def _completion(self, request: Request) -> Completion:
        assert request.finish_reason is not None
        shown = request.tokens[:-1] if request.finish_reason == "stop" else request.tokens
        text = "" if self.tokenizer is None else self._continuation(request.prompt, shown)
        return Completion(
            text, request.tokens, request.logprobs, request.finish_reason, request.seed, request.prompt
        )

    def _continuation(self, prompt: list[int], tokens: list[int]) -> str:
        """Decoded after the prompt's end: alone, a SentencePiece token would lose its leading space."""
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        before, whole = (self.tokenizer.decode(prompt[-8:] + tail, **options) for tail in ([], tokens))
        return whole[len(os.path.commonprefix([before, whole])) :]  # noqa: RUF071
