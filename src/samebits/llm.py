"""`LLM`: a checkpoint on a device, with text or token ids in and out."""

import asyncio
import contextlib
import os
import queue
import secrets
import threading
from collections.abc import AsyncGenerator, Callable, Collection, Generator, Hashable, MutableSet, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import torch

from samebits.engine.beams import MAX_WIDTH, Beam, Search
from samebits.engine.engine import CLOSED, Engine, Stats
from samebits.engine.job import Job, OnUpdate
from samebits.engine.request import NOT_FINITE, Completion, Request, Update
from samebits.grammar import GrammarCompiler, Matcher
from samebits.grammar.compiler import grammar_field
from samebits.mailbox import Mailbox
from samebits.models.cache import KV_DTYPES
from samebits.numerics import fingerprint
from samebits.ops.checks import need_choice
from samebits.ops.launch import pick_device
from samebits.progress import progress_bar
from samebits.sampling_params import SamplingParams
from samebits.settings import as_python, check_flag, check_size
from samebits.speculation import Speculate, check_speculate, choose_drafting
from samebits.text import Conversation, Detokenizer, Prompt, PromptEncoder, Vocabulary, detokenizer_for
from samebits.text.dates import check_date
from samebits.text.prompts import NO_TOKENIZER, conversation_list, prompt_list

if TYPE_CHECKING:
    from samebits.checkpoint import Checkpoint
    from samebits.checkpoint.update import Named

Model: TypeAlias = "str | os.PathLike[str] | Checkpoint | torch.nn.Module"
Params = SamplingParams | Sequence[SamplingParams] | None
PROGRESS_SECONDS = 0.1
# No LLM may start on a checkpoint while another is packing it.
_JOINING = threading.Lock()


def _join(llm: "LLM", model: "Checkpoint", pack: bool) -> None:
    """Weights that another LLM runs on stay as they are, since its CUDA graphs hold their addresses."""
    from samebits.checkpoint import packing

    with _JOINING:
        if model.state.refusal:
            raise RuntimeError(model.state.refusal)
        if not pack and packing.packed_matrices(model.weights):
            raise ValueError("pack is False, but the checkpoint is already packed; load it with pack=False")
        if pack and not model.state.users:
            packing.pack_weights(model.weights)
        model.state.users.add(llm)
        llm._joined.append(model.state.users)


class LLM:
    """A Hugging Face checkpoint, by Hub id or folder, whose results do not depend on how they are batched.

    `kv_dtype` is "fp8" or "int8", and `quantize` is "fp8", "fp8-weights" or "int4-weights". Up to
    `max_batch` prompts run at once, in a cache of `cache_tokens` tokens that by default is sized from the
    free memory. On a GPU every kernel is compiled here, and each decode step is one CUDA graph unless
    `graphs` is off.

    `model` may also be a transformers model in memory, whose weights are copied.

    `speculate` says what drafts tokens for the model to check: "self" is a 4-bit copy of the model, "lookup"
    is a match in the text so far, and "auto" picks between those and no drafts by their measured cost. It may
    also be False, or the Hub id or folder of an EAGLE-3 drafter, a DFlash drafter or a smaller model.
    `pack` keeps BF16 weights in about 12 bits each wherever that is faster. None of `speculate`, `pack` and
    `prefix_cache` changes a result. Every method may be called from any thread.

    `date` is the day that chat templates are told: "YYYY-MM-DD", "today", or by default a fixed day.
    """

    def __init__(
        self,
        model: Model,
        device: torch.device | str | None = None,
        dtype: torch.dtype | str | None = None,
        kv_dtype: str | None = None,
        quantize: str | None = None,
        speculate: Speculate = "auto",
        *,
        max_batch: int = 256,
        cache_tokens: int | None = None,
        graphs: bool = True,
        pack: bool = True,
        prefix_cache: bool = True,
        revision: str | None = None,
        date: str | None = None,
    ) -> None:
        # This imports transformers, which a user of the ops alone does not need.
        from samebits import checkpoint

        max_batch = check_size("max_batch", max_batch)
        if cache_tokens is not None:
            cache_tokens = check_size("cache_tokens", cache_tokens)
        need_choice("kv_dtype", kv_dtype, (None, *KV_DTYPES))
        graphs, prefix_cache = check_flag("graphs", graphs), check_flag("prefix_cache", prefix_cache)
        pack = check_flag("pack", pack)
        check_date(date)
        check_speculate(speculate)
        if isinstance(model, torch.nn.Module):
            if revision:
                raise ValueError("model is in memory; revision applies only to a Hub id")
            device = device or next(model.parameters()).device
        if isinstance(model, checkpoint.Checkpoint):
            if device or dtype or quantize or revision:
                raise ValueError(
                    "model is already loaded; device, dtype, quantize and revision apply only as it loads"
                )
            device = model.weights.embedding.device
        self.device = pick_device(device)
        # This refuses a device that the kernels cannot use, before any weights load.
        self.fingerprint = fingerprint(self.device)
        if isinstance(model, torch.nn.Module):
            model = checkpoint.from_model(model, self.device, dtype, quantize, pack=pack)
        elif not isinstance(model, checkpoint.Checkpoint):
            model = checkpoint.load(model, self.device, dtype, quantize, revision=revision, pack=pack)
        self._joined: list[MutableSet[Any]] = []  # the users of each checkpoint that it runs on
        _join(self, model, pack)
        self.tokenizer: Any = model.tokenizer
        self.spec, self._checkpoint, self._prefix_cache = model.spec, model, prefix_cache
        self.sampling_defaults = dict(model.sampling_defaults)
        self._state, self._stop_tokens, self._pack = model.state, model.stop_tokens, pack
        stored = KV_DTYPES[kv_dtype] if kv_dtype else model.weights.embedding.dtype
        drafting = choose_drafting(speculate, model, pack, partial(_join, self, pack=pack))
        self.engine = Engine(model.spec, model.weights, max_batch, cache_tokens, graphs, stored, drafting)
        self._encoder = PromptEncoder(
            self.tokenizer, self.spec.vocabulary, self.context, model.stop_tokens, date
        )
        self._vocabulary = None if self.tokenizer is None else Vocabulary(self.tokenizer)
        self._grammars: GrammarCompiler | None = None
        if self._vocabulary is not None:
            self._stop_tokens |= self._vocabulary.markers.stop_tokens
            self._grammars = GrammarCompiler(self._vocabulary, self.spec.vocabulary, self._stop_tokens)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def revision(self) -> str | None:
        """The Hub commit of the weights. It is None for a folder's, and after `update_weights`."""
        return self._state.revision

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its continuation can have: the model's limit, or the cache's."""
        return self.engine.context

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, *, progress: bool = False
    ) -> list[Completion]:
        """Continue each prompt, a string or a list of token ids, under one `params` or one for each.

        Returns the `n` samples of the first prompt, then those of the next. `progress` shows a bar.
        """
        return self._run("prompts", prompts, params, progress)

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        progress: bool = False,
        **template: Any,
    ) -> list[Completion]:
        """Answer each list of {"role", "content"} messages, with reasoning and tool calls set apart.

        `tools`, `tool_choice` and `parallel_tool_calls` are as in OpenAI's API. Other keywords go to the chat
        template.
        """
        return self.generate(self._chat_prompts(conversations, template), params, progress=progress)

    async def agenerate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Completion]:
        """`generate` for asyncio. Cancelling the task cancels its samples."""
        updates = self._async_updates(partial(self._all_requests, "prompts", prompts, params), rest=None)
        requests: list[Request] = []
        async with contextlib.aclosing(updates):
            async for job, _ in updates:
                requests = job.requests
        return [request.completion() for request in requests]

    async def achat(
        self, conversations: Conversation | Sequence[Conversation], params: Params = None, **template: Any
    ) -> list[Completion]:
        """`chat` for asyncio."""
        return await self.agenerate(
            await asyncio.to_thread(self._chat_prompts, conversations, template), params
        )

    def chat_prompt(self, messages: Conversation, **template: Any) -> list[int]:
        """The token ids that `chat` would continue. Any method answers this very list as `chat` does."""
        return self._encoder.encode_chat("messages", messages, template)

    def score(
        self,
        token_id_lists: Prompt | Sequence[Prompt],
        *,
        temperature: float | None = None,
        progress: bool = False,
    ) -> list[list[float]]:
        """For each list, the log-probability of every token after the first, as `generate` reports it.

        Give the `temperature` to match a generation whose log-probabilities were `tempered`.
        """
        params = SamplingParams(
            max_tokens=0, prompt_logprobs=True, temperature=temperature or 0, tempered=True
        )
        scored = self._run("token_id_lists", token_id_lists, params, progress)
        for index, done in enumerate(scored):
            if done.finish_reason == "error":
                raise FloatingPointError(f"token_id_lists[{index}]: {NOT_FINITE}")
            if done.finish_reason == "cancelled":
                raise RuntimeError(CLOSED)
        return [done.prompt_logprobs for done in scored]

    def submit(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        on_update: OnUpdate | None = None,
        *,
        cache_scope: Hashable = None,
    ) -> Job:
        """Start a prompt and return at once. The engine's thread calls `on_update`, which must not block.

        Cached pages are shared only between requests with an equal `cache_scope`.
        """
        if on_update is not None and not callable(on_update):
            raise TypeError(f"on_update is a {type(on_update).__name__}; it must be a function")
        try:
            hash(cache_scope)
        except TypeError:
            raise TypeError(f"cache_scope is {cache_scope!r}; it must be hashable") from None
        loop = self.engine.loop
        loop.need_runner()
        job = Job(loop, self._requests("prompt", prompt, params, cache_scope), on_update)
        job.outlives_main = on_update is not None
        with loop.started(job, wait=False):
            return job

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Generator[Update, None, None]:
        """The updates of one prompt's samples. Work starts at the first `next`, and closing cancels it."""
        requests = self._requests("prompt", prompt, params)

        def updates() -> Generator[Update, None, None]:
            loop = self.engine.loop
            arrived: queue.SimpleQueue[Update] = queue.SimpleQueue()
            job, left = Job(loop, requests, arrived.put), len(requests)
            with loop.started(job, wait=False):
                while left:
                    loop.worker.check_can_wait()
                    update = arrived.get()
                    if job.error is not None:
                        raise job.error
                    left -= update.completion is not None
                    yield update

        return updates()

    async def astream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AsyncGenerator[Update, None]:
        """`stream` for asyncio. Updates that arrive while the reader is busy are joined."""
        updates = self._async_updates(partial(self._requests, "prompt", prompt, params), rest=lambda: 0)
        async with contextlib.aclosing(updates):
            async for _, update in updates:
                yield update

    def prepare_grammars(self) -> None:
        """Index the vocabulary now, which the first request with a grammar would otherwise wait for."""
        if self._grammars is not None:
            self._grammars.prepare()

    def beam_search(
        self,
        prompt: Prompt,
        width: int = 4,
        max_tokens: int = 64,
        *,
        length_penalty: float = 1.0,
        stop_token_ids: Collection[int] = (),
        ignore_eos: bool = False,
    ) -> list[Beam]:
        """The `width` best continuations by beam search, best first. Other requests wait meanwhile."""
        width, length_penalty = check_size("width", width, most=MAX_WIDTH), as_python(length_penalty)
        if not isinstance(length_penalty, int | float) or not -16 <= length_penalty <= 16:
            raise ValueError(f"length_penalty is {length_penalty!r}; it must be a number from -16 to 16")
        params = SamplingParams(max_tokens=max_tokens, stop_token_ids=stop_token_ids, ignore_eos=ignore_eos)
        (request,) = self._requests("prompt", prompt, params)
        if request.matcher:
            raise ValueError("prompt has tools that need a grammar, which beam search cannot follow")
        engine = self.engine
        search = Search(
            request.prompt, width, request.budget, length_penalty, request.stops, engine.loop.check_cancelled
        )
        paths = engine.call(lambda: search.run(engine.runner, engine.scheduler.pool))
        beams = []
        for path in paths:
            stopped, text = path.tokens[-1] in request.stops, self._detokenizer(request.prompt, params)
            if text:
                text.extend(path.tokens[: -1 if stopped else None])
                text.close()
            shown = text.whole if text else ""
            score = path.score(length_penalty)
            beams.append(Beam(shown, path.tokens, path.logprobs, score, "stop" if stopped else "length"))
        return beams

    def update_weights(self, named_tensors: "Named | torch.nn.Module") -> None:
        """Overwrite some or all weights, by their Hugging Face names, and empty the prefix cache.

        A model in memory gives all of its own. Requests made before end on the old weights. If a name, shape
        or dtype is wrong, nothing is changed.
        """
        from samebits import checkpoint
        from samebits.checkpoint.packing import table_addresses
        from samebits.checkpoint.release import restore

        given = checkpoint.by_name(named_tensors)

        def update() -> None:
            self._need_own_weights("updating")
            if self._state.released:
                restore(self._checkpoint, given, self._pack)
                self.engine.restore_weights()
                return
            self.engine.scheduler.pool.forget()
            captured = table_addresses(self._checkpoint.weights)
            try:
                checkpoint.update(self._checkpoint, given)
            finally:
                self.engine.loop.refusal = self._state.refusal
                if table_addresses(self._checkpoint.weights) != captured:
                    self.engine.recapture()
            self.engine.refresh_drafter()

        self.engine.call(update)

    def release_weights(self) -> None:
        """Free the memory of the weights, of their 4-bit copy and of the cache, once earlier requests end.

        Later ones are refused until an `update_weights` that gives every weight, which brings all three back.
        """
        from samebits.checkpoint.release import release

        def free() -> None:
            self._need_own_weights("releasing")
            release(self._checkpoint)
            self.engine.release_weights(self._state.refusal)

        self.engine.call(free)

    def stats(self) -> Stats:
        return self.engine.stats()

    def release_cache(self) -> None:
        """Free the cache's memory, once the requests made so far have ended. Later ones are refused."""
        self.engine.release_cache()

    def retake_cache(self) -> None:
        """Undo `release_cache`, with an empty cache of the same size."""
        self.engine.retake_cache()

    def close(self) -> None:
        """Cancel every request, and free the weights and the cache. Later requests are refused."""

        def drop_checkpoint() -> None:
            for users in self._joined:
                users.discard(self)
            del self._checkpoint

        self.engine.close(drop_checkpoint)

    def _need_own_weights(self, doing: str) -> None:
        if len(self._state.users) > 1:
            raise RuntimeError(f"another LLM runs on these weights; close it before {doing} them")

    def _run(self, name: str, prompts: Any, params: Params, progress: bool) -> list[Completion]:
        """Check every prompt before any runs. A caller that is interrupted leaves nothing behind."""
        check_flag("progress", progress)
        job = Job(self.engine.loop, self._all_requests(name, prompts, params))
        with self.engine.loop.started(job):
            if progress:
                with progress_bar(total := len(job.requests)) as show:
                    while not job.wait(PROGRESS_SECONDS):
                        show(total - len(job.unfinished))
                    show(total)
            return job.result()

    async def _async_updates(
        self, make_requests: Callable[[], list[Request]], rest: Callable[[], float] | None
    ) -> AsyncGenerator[tuple[Job, Update], None]:
        """Tokenizing and compiling a grammar are slow, so the requests are made off the event loop."""
        requests = await asyncio.to_thread(make_requests)
        mailbox = Mailbox(len(requests), rest)
        job = Job(self.engine.loop, requests, mailbox.receive)
        with self.engine.loop.started(job, wait=False):
            async for _, update in mailbox.updates():
                if job.error is not None:
                    raise job.error
                yield job, update

    def _chat_prompts(self, conversations: Any, template: dict[str, Any]) -> list[list[int]]:
        return [
            self._encoder.encode_chat(f"conversations[{i}]", messages, template)
            for i, messages in enumerate(conversation_list(conversations))
        ]

    def _all_requests(self, name: str, prompts: Any, params: Params) -> list[Request]:
        prompts = prompt_list(name, prompts)
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise ValueError(
                f"params has {len(each)} entries; it must have one for each of {len(prompts)} prompts"
            )
        pairs = enumerate(zip(prompts, each, strict=True))
        return [request for i, pair in pairs for request in self._requests(f"{name}[{i}]", *pair)]

    def _requests(self, name: str, prompt: Any, params: Any, cache_scope: Hashable = None) -> list[Request]:
        """One for each sample."""
        p = SamplingParams() if params is None else params
        if not isinstance(p, SamplingParams):
            raise TypeError(f"params is {params!r}; it must be a samebits.SamplingParams")
        if p.stop and self.tokenizer is None:
            raise ValueError(f"stop has strings, but {NO_TOKENIZER}; use stop_token_ids")
        ids = self._encoder.encode(name, prompt, room=min(p.max_tokens, 1))
        budget = min(p.max_tokens, self.context - len(ids))
        seed = secrets.randbits(53) if p.seed is None else p.seed
        scope = cache_scope if self._prefix_cache else object()
        stops = frozenset(p.stop_token_ids).union(() if p.ignore_eos else self._stop_tokens)
        size = self.spec.vocabulary
        if p.logit_bias and (token := max(p.logit_bias)) >= size:
            raise ValueError(f"logit_bias has token {token}; the model's ids are from 0 to {size - 1}")
        if p.min_tokens and all(token in stops for token in range(size)):
            raise ValueError(f"min_tokens is {p.min_tokens}, but every token is a stop token")
        if self._grammars is None and (field := grammar_field(ids, p)):
            raise ValueError(f"{field} is given, but {NO_TOKENIZER}")
        grammar = self._grammars.compile(ids, p) if self._grammars else None
        matchers = [Matcher(grammar) if grammar else None for _ in range(p.n)]
        return [
            Request(ids, p, budget, seed, index, stops, self._detokenizer(ids, p), scope, matcher)
            for index, matcher in enumerate(matchers)
        ]

    def _detokenizer(self, prompt: list[int], params: SamplingParams) -> Detokenizer | None:
        return None if self._vocabulary is None else detokenizer_for(self._vocabulary, prompt, params)
