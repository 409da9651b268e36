"""The constants of a pass of `attention`, and how each of its blocks begins."""

from dataclasses import dataclass

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.attention.cache import CacheConfig
from samebits.kernels.attention.key_lanes import TILE, plan_walk
from samebits.kernels.attention.key_tiles import prefetch_tile
from samebits.kernels.attention.query_tiles import find_queries, query_rows, reader_of
from samebits.kernels.layouts import arange


@dataclass(frozen=True)
class AttentionConfig(CacheConfig):
    group: int  # query heads for each KV head
    lanes: int
    scale: float
    softcap: float | None
    causal: bool
    window: int | None
    chunk: int | None

    parts: int  # a head is taken whole (1), or in an 8-bit cache as its even and its odd columns (2)
    paired: bool  # an 8-bit cache can be loaded 16 bits at a time
    aligned: bool  # every key and value begins on a multiple of 16 bytes
    reads_once: bool  # a latent key is loaded as its value and the rest
    k_step: int  # the stride from one key of a page to the next, as a constant that the loads can carry
    v_step: int
    run: int  # keys in a row that are sure to share a page, at most a tile; 1 if they are gathered
    adjacent: int  # keys in a row with no gap between them

    scope: str  # "token", "sequence" or "group": see `query_tiles`
    shares: bool  # there is a pass of scope "group"
    appends: bool  # this pass first stores the new tokens in the cache
    leads: bool  # this is the first of several passes, and so an ordinary launch
    resumes: bool  # this pass starts from the states that an earlier one stored
    stores: bool  # this pass stores its lanes' states, where otherwise it folds them and writes the output
    one_lane: bool  # a block has just one lane, so it loads and stores its state outside the loop
    block_m: int
    threads: int
    keys_as_rows: bool  # transpose the dots, putting the few queries on the side that can be 8 wide
    by_head: bool  # the blocks of one KV head run together, so that its keys stay in L2
    prefetch: bool  # a block asks L2 for its first tile, ahead of the PDL wait
    early: bool  # all but q and the new tokens may be loaded ahead of the PDL wait

    @property
    def waits_late(self) -> bool:
        """Whether a block plans its work ahead of its PDL wait.

        The first of several passes is an ordinary launch, so later ones have only its states to wait for.
        """
        return (self.early or self.resumes) and not self.leads


@triton.jit
def _plan(p: tl.tuple, s: tl.tuple, b: tl.tuple, stale: tl.constexpr, c: tl.constexpr) -> tl.tuple:
    """Return this block's `QueryTile`, `QueryRows`, `Reader` and `Walk`."""
    tile = find_queries(p, s, b, stale, c)
    rows = query_rows(p, s, b, tile, arange(c.block_m), stale, c)
    reader = reader_of(p, s, tile, rows, stale, c)
    first, last = reader.low // TILE, tl.where(reader.low < reader.high, tl.cdiv(reader.high, TILE), 0)
    if c.resumes and not c.stores:
        # A lane with nothing but a stored state is still visited, on a tile that no row sees.
        first = tl.minimum(first, reader.done_low // TILE)
        last = tl.maximum(last, tl.minimum(tl.cdiv(reader.done_high, TILE), first + c.lanes))
    return tile, rows, reader, plan_walk(b, first, last, c)


@triton.jit
def begin(p: tl.tuple, s: tl.tuple, b: tl.tuple, c: tl.constexpr) -> tl.tuple:
    """Return the block's `QueryTile`, `QueryRows`, `Reader` and `Walk`. `wait_for_inputs` must follow."""
    if not c.waits_late:
        if c.prefetch and not c.leads:
            # What is read here may be stale: it is only a hint.
            _, _, reader, walk = _plan(p, s, b, True, c)
            prefetch_tile(p, s, b, reader, walk, True, c)
        pdl.wait(c)
        pdl.release(c)
    return _plan(p, s, b, False, c)


@triton.jit
def wait_for_inputs(c: tl.constexpr) -> None:
    """Queries and keys may be loaded after this.

    A pass that resumes must also call `pdl.wait`, before it ends or touches a state.
    """
    if c.waits_late:
        if not c.resumes:
            pdl.wait(c)
        pdl.release(c)
