"""Log-probabilities beyond the sampled token's: of a prompt, and of the likeliest tokens at a position."""

from collections.abc import Callable, Sequence

import torch

from samebits.engine.request import Request, Top
from samebits.engine.scheduler import Chunk, Pending, Result
from samebits.engine.transfer import download, take, upload
from samebits.models.decoder import PDL, Decoder
from samebits.ops.sample import logprobs

# Rows of logits that scoring holds at once, and that ranking does, whose keys are larger.
SCORED_ROWS, RANKED_ROWS = 512, 32


def largest(x: torch.Tensor, count: int) -> torch.Tensor:
    """The columns of each float32 row's largest values, best first. Ties go to the lower column.

    `torch.topk` breaks ties by the shape of its input, so it is given keys that have none.
    """
    bits = (x + 0.0).view(torch.int32)  # -0 becomes +0
    keys = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long()
    keys.mul_(1 << 32).sub_(torch.arange(x.shape[1], device=x.device))
    return keys.topk(min(count, x.shape[1])).indices


def scores(logits: torch.Tensor, tokens: torch.Tensor, temperature: torch.Tensor) -> torch.Tensor:
    """`logprobs`, always with one layout of tokens, so that one compiled kernel serves."""
    given = torch.empty(len(tokens), dtype=torch.int32, device=logits.device).copy_(tokens)
    return logprobs(logits, given, temperature=temperature, pdl=PDL)


def _temperatures(requests: Sequence[Request], device: torch.device) -> torch.Tensor:
    return upload([r.params.temperature * r.params.tempered for r in requests], device, torch.float32)


def top_logprobs(logits: torch.Tensor, requests: Sequence[Request]) -> Callable[[], dict[int, Top]]:
    """Start ranking each row whose request asks for it. Calling the result waits, and gives them by row."""
    asking = [row for row, request in enumerate(requests) if request.params.top_logprobs]
    pieces = []
    for first in range(0, len(asking), RANKED_ROWS):
        rows = asking[first : first + RANKED_ROWS]
        part, temperature = take(logits, rows), _temperatures([requests[row] for row in rows], logits.device)
        ids = largest(part, max(requests[row].params.top_logprobs for row in rows))
        values = torch.stack([scores(part, column, temperature) for column in ids.unbind(1)], 1)
        pieces.append((rows, download(ids), download(values)))

    def wait() -> dict[int, Top]:
        return {
            row: list(zip(*pair, strict=True))[: requests[row].params.top_logprobs]
            for rows, ids, values in pieces
            for row, *pair in zip(rows, ids().tolist(), values().tolist(), strict=True)
        }

    return wait


def score_prompts(decoder: Decoder, hidden: torch.Tensor, chunks: list[Chunk], starts: list[int]) -> Pending:
    """The scores that `chunks` ask for. Their hidden states begin at `starts`."""
    terms = [
        (first + position - chunk.start, chunk.request.prompt[position + 1], chunk.request)
        for first, chunk in zip(starts, chunks, strict=False)
        for position in chunk.scored
    ]

    def send(
        rows: Sequence[int], tokens: Sequence[int], requests: Sequence[Request]
    ) -> tuple[Callable[[], torch.Tensor], Callable[[], dict[int, Top]]]:
        logits, device = decoder.logits(take(hidden, rows)), hidden.device
        values = scores(logits, upload(tokens, device), _temperatures(requests, device))
        return download(values), top_logprobs(logits, requests)

    pieces = [send(*zip(*terms[i : i + SCORED_ROWS], strict=True)) for i in range(0, len(terms), SCORED_ROWS)]

    def results() -> list[Result]:
        values = (value for wait, _ in pieces for value in wait().tolist())
        tops = (top for _, wait in pieces for top in wait().values())
        return [
            Result(
                request,
                [],
                [next(values) for _ in scored],
                [next(tops) for _ in scored] if request.params.top_logprobs else (),
            )
            for request, _, _, scored, *_ in chunks
            if scored
        ]

    return results
