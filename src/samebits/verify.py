"""The contract, checked on one model and machine: the same requests must give the same bits every way."""

import itertools
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from samebits.engine.draft_policy import COPY, LOOKUP, MODEL
from samebits.engine.drafters.lookup import Lookup
from samebits.engine.drafters.plan import Drafting
from samebits.engine.request import Completion
from samebits.formats import pack
from samebits.llm import LLM
from samebits.models.cache import PAGE_SIZE
from samebits.numerics import fingerprint
from samebits.ops.experts.op import experts
from samebits.ops.launch import pick_device
from samebits.ops.linear.op import linear
from samebits.sampling_params import SamplingParams
from samebits.speculation import Speculate, choose_drafting

# The first requests have prompts of these lengths, and each grows into a further page.
SHORT = (1, PAGE_SIZE - 1, PAGE_SIZE + 1)
NEW_TOKENS = 3 * PAGE_SIZE // 2
# With one long prompt, they are the probes, which the slower checks run one at a time.
PROBES = len(SHORT) + 1
BEAMS, BEAM_TOKENS = 4, 8
# Packed and plain weights are compared at these row counts, on the model's shapes cut down to these sizes.
PACKED_ROWS, PACKED_WIDTH, PACKED_EXPERTS = (1, 9, 32, 100, 2048), 32768, 4
NOT_PACKED = "no weight is packed"
STYLES: list[dict[str, Any]] = [
    {"temperature": 0.8},
    {"temperature": 1.0, "top_k": 20, "top_p": 0.9},
    {"temperature": 1.2, "min_p": 0.05},
    {},
]


class Outcome(NamedTuple):
    result: Literal["pass", "fail", "skip"]
    detail: str


class Trace(NamedTuple):
    """What must not change about a continuation."""

    token_ids: Sequence[int]
    logprobs: Sequence[float]


Traces = Sequence[Trace | Completion]


def compare(got: Traces, want: Traces, **evidence: int) -> Outcome:
    """Bit for bit. `evidence` counts what had to happen for agreement to show anything."""
    for request, pair in enumerate(zip(got, want, strict=True)):
        ours, theirs = (zip(t.token_ids, map(float.hex, t.logprobs), strict=True) for t in pair)
        for place, (one, other) in enumerate(itertools.zip_longest(ours, theirs)):
            if one != other:
                return Outcome("fail", f"request {request}, token {place}: {one} in place of {other}")
    if any(isinstance(done, Completion) and done.finish_reason == "error" for done in (*got, *want)):
        return Outcome("fail", "the logits were not finite; float16 may have overflowed")
    counts = {"tokens": sum(len(done.token_ids) for done in want), **evidence}
    detail = ", ".join(f"{count} {name}" for name, count in counts.items())
    return Outcome("pass" if all(counts.values()) else "skip", detail)


def _crowd(count: int, vocabulary: int, longest: int) -> tuple[list[list[int]], list[SamplingParams]]:
    """Each prompt repeats a phrase, so that a drafter has something to find."""
    rng = random.Random(0)
    lengths = [*SHORT, longest, *(rng.randint(1, longest) for _ in range(count - PROBES))]
    prompts = [(rng.choices(range(vocabulary), k=7) * length)[:length] for length in lengths]
    params = [
        SamplingParams(
            max_tokens=NEW_TOKENS if i < PROBES else rng.randint(2, NEW_TOKENS // 2),
            seed=i,
            ignore_eos=True,
            **STYLES[i % len(STYLES)],
        )
        for i in range(count)
    ]
    return prompts, params


def _with_penalties(params: SamplingParams, plain: Completion) -> SamplingParams:
    """The bias and the stop token are taken from the `plain` answer, so that they come into play."""
    return replace(
        params,
        presence_penalty=0.4,
        frequency_penalty=0.2,
        repetition_penalty=1.1,
        logit_bias=dict.fromkeys(plain.token_ids[::4], -1),
        min_tokens=params.max_tokens,
        stop_token_ids=plain.token_ids[:1],
    )


def _product(x: torch.Tensor, weight: Any) -> torch.Tensor:
    """A stack of matrices is the second projection of experts whose first one passes x on."""
    if len(weight.shape) == 2:
        return linear(x, weight, out_dtype=torch.float32)
    count, _, k = weight.shape
    gate_up = torch.eye(k, dtype=x.dtype, device=x.device).repeat(count, 2, 1)
    ids = torch.arange(len(x), device=x.device)[:, None] % count
    return experts(x, gate_up, weight, x[:, :1], ids, out_dtype=torch.float32)


def _compare_packed(shapes: Collection[torch.Size], device: torch.device) -> Outcome:
    """On random weights, with enough zeros and outliers among them that many runs need the table."""
    generator = torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, generator=generator, dtype=torch.bfloat16, device=device)
    for *stack, n, k in sorted(shapes):
        weight = normal(*(min(count, PACKED_EXPERTS) for count in stack), min(n, PACKED_WIDTH), k)
        weight.view(-1)[::1009], weight.view(-1)[5::997] = 0, 300
        packed = pack(weight)
        for rows in PACKED_ROWS:
            x = normal(rows, k)
            if not torch.equal(*(_product(x, w).view(torch.int32) for w in (packed, weight))):
                return Outcome("fail", f"{rows} rows times a weight of shape {list(weight.shape)}")
    return Outcome("pass", f"{len(shapes)} shapes, {PACKED_ROWS[0]} to {PACKED_ROWS[-1]} rows")


def _drafters(speculate: Speculate, model: Any, pack: bool) -> dict[str, Speculate]:
    """Each source of drafts that `speculate` gives this model, and the value that asks for it alone."""
    drafting = choose_drafting(speculate, model, pack, lambda draft: None) or Drafting()
    found: dict[str, Speculate] = {COPY: COPY} if drafting.copy else {}
    if drafting.start:
        found |= {LOOKUP: LOOKUP} if drafting.start is Lookup else {MODEL: speculate}
    return found


class Verifier:
    """Takes the arguments of `LLM`. Each check is against plain decoding of a crowd of `requests`."""

    def __init__(
        self,
        model: str,
        device: str | None = None,
        dtype: torch.dtype | str | None = None,
        quantize: str | None = None,
        speculate: str | Literal[False] = "auto",
        prefix_cache: bool = True,
        requests: int | None = None,
        revision: str | None = None,
        pack: bool = True,
        **options: Any,
    ) -> None:
        from samebits import checkpoint
        from samebits.checkpoint.packing import packed_matrices

        chosen = pick_device(device)
        self.fingerprint = fingerprint(chosen)
        self._load = partial(checkpoint.load, model, chosen, dtype, quantize, revision=revision)
        self._checkpoint: Any = self._load(pack=pack)
        self.revision = self._checkpoint.state.revision
        self._packed_shapes = {matrix.shape for matrix in packed_matrices(self._checkpoint.weights)}
        self._device, self._prefix_cache, self._on_gpu = chosen, prefix_cache, chosen.type == "cuda"
        self._drafters = _drafters(speculate, self._checkpoint, pack)
        usual, longest = (200, 1100) if self._on_gpu else (12, 100)
        count = requests or usual
        self._plain = {"speculate": False, "prefix_cache": False, "max_batch": min(count, 256), **options}
        self._plain["pack"] = self._is_packed = pack
        self._current: tuple[dict[str, Any], LLM] | None = None
        room = self._engine().context - NEW_TOKENS
        if room < max(SHORT):
            raise ValueError(f"verify needs a context of at least {max(SHORT) + NEW_TOKENS} tokens")
        self._prompts, self._params = _crowd(count, self._checkpoint.spec.vocabulary, min(longest, room))
        self._want = self._engine().generate(self._prompts, self._params)

    def checks(self) -> dict[str, Callable[[], Outcome]]:
        return {
            "Alone and in a crowd": self._alone,
            "Another order, in chunks": self._reordered,
            "Rescoring": self._rescored,
            "Prefill in place of decode": self._resumed,
            "Streaming": self._streamed,
            "One of n samples": self._among_samples,
            "Penalties": self._penalised,
            "Beam search": self._beams,
            "Prefix cache": self._from_prefixes,
            "Preemption": self._preempted,
            "Without CUDA graphs": self._eager,
            "Speculation: lookup": partial(self._drafted, LOOKUP),
            "Speculation: self": partial(self._drafted, COPY),
            "Speculation: given drafter": partial(self._drafted, MODEL),
            "Packed weights: ops": self._packed_products,
            "Packed weights: model": self._unpacked,
        }

    def _engine(self, **changes: Any) -> LLM:
        """The plain engine with those changes. All share the weights, and only one has a cache at a time."""
        if self._current is None or self._current[0] != changes:
            if self._current is not None:
                self._current[1].close()
            self._current, options = None, self._plain | changes
            if self._checkpoint is None or options["pack"] != self._is_packed:
                # The old weights go first, since the device may not have room for both.
                self._checkpoint, self._is_packed = None, options["pack"]
                self._checkpoint = self._load(pack=self._is_packed, revision=self.revision)
            self._current = changes, LLM(self._checkpoint, **options)
        return self._current[1]

    def _probes(self) -> list[tuple[list[int], SamplingParams]]:
        return list(zip(self._prompts, self._params, strict=True))[:PROBES]

    def _singly(self, llm: LLM) -> list[Completion]:
        return [llm.generate([prompt], params)[0] for prompt, params in self._probes()]

    def _alone(self) -> Outcome:
        return compare(self._singly(self._engine()), self._want[:PROBES], others=len(self._want) - 1)

    def _reordered(self) -> Outcome:
        want, llm = self._want, self._engine()
        scheduler = llm.engine.scheduler
        usual, scheduler.chunk_tokens = scheduler.chunk_tokens, 3 * PAGE_SIZE + 1
        got = llm.generate(self._prompts[::-1], self._params[::-1])
        scheduler.chunk_tokens = usual
        return compare(got[::-1], want)

    def _scores(self, prompts: Sequence[list[int]], answers: Traces) -> list[Trace]:
        pairs = list(zip(prompts, answers, strict=True))
        scores = self._engine().score([[*prompt, *answer.token_ids] for prompt, answer in pairs])
        return [
            Trace(answer.token_ids, each[len(prompt) - 1 :])
            for (prompt, answer), each in zip(pairs, scores, strict=True)
        ]

    def _rescored(self) -> Outcome:
        return compare(self._scores(self._prompts, self._want), self._want)

    def _beams(self) -> Outcome:
        prompt = self._prompts[PROBES - 1]
        # Each beam takes up to two pages beside the prompt's.
        llm = self._engine(cache_tokens=len(prompt) + 2 * BEAMS * PAGE_SIZE)
        beams = llm.beam_search(prompt, BEAMS, BEAM_TOKENS, ignore_eos=True)
        got = [Trace(beam.token_ids, beam.logprobs) for beam in beams]
        return compare(got, self._scores([prompt] * len(got), got), beams=len(got))

    def _resumed(self) -> Outcome:
        """The first half of each answer becomes part of its prompt."""
        prompts, params, want = [], [], []
        for done, given in zip(self._want, self._params, strict=True):
            half = len(done.token_ids) // 2
            prompts.append(done.prompt_token_ids + done.token_ids[:half])
            params.append(replace(given, max_tokens=given.max_tokens - half))
            want.append(Trace(done.token_ids[half:], done.logprobs[half:]))
        return compare(self._engine().generate(prompts, params), want)

    def _streamed(self) -> Outcome:
        updates = list(self._engine().stream(*self._probes()[-1]))
        got = Trace([t for u in updates for t in u.token_ids], [p for u in updates for p in u.logprobs])
        return compare([got], [self._want[PROBES - 1]])

    def _among_samples(self) -> Outcome:
        want = self._want[:PROBES]
        params = [replace(given, n=3) for given in self._params[:PROBES]]
        return compare(self._engine().generate(self._prompts[:PROBES], params)[::3], want)

    def _penalised(self) -> Outcome:
        """The probes have penalties and the rest of the crowd has none, so the rest must keep their bits."""
        llm, prompts = self._engine(), self._prompts[:PROBES]
        params = list(map(_with_penalties, self._params, self._want[:PROBES]))
        alone = [llm.generate([prompt], given)[0] for prompt, given in zip(prompts, params, strict=True)]
        got = llm.generate(self._prompts, params + self._params[PROBES:])
        changed = sum(one.token_ids != other.token_ids for one, other in zip(alone, self._want, strict=False))
        return compare(got, alone + self._want[PROBES:], changed=changed)

    def _from_prefixes(self) -> Outcome:
        if not self._prefix_cache:
            return Outcome("skip", "it is turned off")
        want, llm = self._want, self._engine(prefix_cache=True)
        llm.generate(self._prompts, SamplingParams(max_tokens=1))
        got = llm.generate(self._prompts, self._params)
        return compare(got, want, cached=llm.stats().cached_tokens)

    def _preempted(self) -> Outcome:
        """The cache has room for only one of the short requests to reach its end."""
        want, llm = self._want[: len(SHORT)], self._engine(cache_tokens=max(SHORT) + NEW_TOKENS)
        got = llm.generate(self._prompts[: len(SHORT)], self._params[: len(SHORT)])
        return compare(got, want, preempted=llm.stats().preemptions)

    def _eager(self) -> Outcome:
        if not self._on_gpu or not self._plain.get("graphs", True):
            return Outcome("skip", "no check here uses graphs")
        return compare(self._engine(graphs=False).generate(self._prompts, self._params), self._want)

    def _packed_products(self) -> Outcome:
        if not self._packed_shapes:
            return Outcome("skip", NOT_PACKED)
        return _compare_packed(self._packed_shapes, self._device)

    def _unpacked(self) -> Outcome:
        """The weights are read again, so this also shows that packing lost nothing."""
        if not self._packed_shapes:
            return Outcome("skip", NOT_PACKED)
        longest = max(map(len, self._prompts)) + NEW_TOKENS
        try:
            llm = self._engine(pack=False, cache_tokens=16 * longest)
        except torch.OutOfMemoryError:
            return Outcome("skip", "the model fits only when it is packed")
        got = self._singly(llm) + llm.generate(self._prompts, self._params)
        return compare(got, self._want[:PROBES] + self._want)

    def _drafted(self, source: str) -> Outcome:
        """Singly too, because a full batch gets no drafts."""
        if source not in self._drafters:
            return Outcome("skip", "speculate does not use it here")
        try:
            want, llm = self._want, self._engine(speculate=self._drafters[source])
        except torch.OutOfMemoryError:
            return Outcome("skip", "it does not fit beside the model")
        scheduler = llm.engine.scheduler
        assert scheduler.policy is not None
        # Drafts are checked even if they are too slow to pay.
        scheduler.policy = scheduler.policy.free()
        got = self._singly(llm) + llm.generate(self._prompts, self._params)
        stats = llm.stats()
        return compare(
            got, want[:PROBES] + want, drafted=stats.drafted_tokens, accepted=stats.accepted_tokens
        )
