"""Requests in loaded slots, as a step finds them."""

from samebits.engine.request import Request
from samebits.engine.rows import Rows
from samebits.engine.slots import Slots


def request_of(params, prompt, output=(), slot=0):
    stops = frozenset(params.stop_token_ids)
    return Request(prompt, params, params.max_tokens, stops=stops, tokens=list(output), slot=slot)


def rows_of(requests, device, behind=0):
    """With `behind` of 1, each request's last token is not yet in the cache, as when drafts are made."""
    return Rows.of(requests, [request.inputs - behind for request in requests], 0, device)


def loaded(requests, vocabulary, device):
    slots = Slots(4, 64, vocabulary, device)
    slots.load([request for request in requests if request.processed])
    return slots
