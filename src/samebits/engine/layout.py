"""Which cache groups a model and its drafter need, and how many pages each store gets."""

from typing import NamedTuple

from samebits.engine.groups import CacheGroup, PagePool
from samebits.engine.pages import PageAllocator
from samebits.models.cache import PAGE_SIZE, Placement, StoreSpec
from samebits.ops.launch import cdiv

# However long a sequence is, its windows have room for a prefill step of this many tokens.
LEAST_CHUNK = 512
# Recurrent states get as much memory as the pages do, but at least this many slots. At most they get this
# many for each sequence of a full batch, besides.
LEAST_SLOTS, SLOTS_A_SEQUENCE = 16, 4
# Further slots, in which a drafter advances its copies of the states.
SPARE_SLOTS = 8


class Layout(NamedTuple):
    pool: PagePool
    model: Placement
    drafter: Placement | None
    context: int  # the longest sequence that fits
    nbytes: int


class CachePlan(NamedTuple):
    """A cache before it has a size. Its unit is a page of every layer, which is one page in each group."""

    model: StoreSpec
    drafter: StoreSpec | None
    context: int  # the model's own limit
    max_batch: int
    spare_slots: int = 0

    @property
    def state_bytes(self) -> int:
        """Of one slot, which has the same number in the model's store and in the drafter's."""
        return self.model.state_bytes + (self.drafter.state_bytes if self.drafter else 0)

    def units_in(self, nbytes: int) -> int:
        """The size of a cache that takes at most that much memory, with its recurrent states."""
        states = (self._slots(nbytes // 2) + self.spare_slots) * self.state_bytes
        return min((nbytes - states) // self.unit_bytes, self.most_units)

    @property
    def unit_bytes(self) -> int:
        drafter_bytes = self.drafter.page_bytes * self._drafter_pages(self.drafter) if self.drafter else 0
        return self.model.page_bytes * len(self.model.reaches) + drafter_bytes

    @property
    def most_units(self) -> int:
        """Enough for a full batch to keep every token of every layer."""
        return self.max_batch * cdiv(self.context, PAGE_SIZE)

    def lay_out(self, units: int) -> Layout:
        pages = units * len(self.model.reaches)
        allocator = PageAllocator(pages)
        groups = [CacheGroup(allocator, reach, PAGE_SIZE) for reach in self.model.reaches]
        own, drafter, nbytes = range(len(groups)), None, pages * self.model.page_bytes
        slots = self._slots(units * self.unit_bytes)
        stored = slots and slots + self.spare_slots
        nbytes += stored * self.state_bytes
        if store := self.drafter:
            if (host := self._host_group(store)) is not None:
                indices = range(host, host + 1)
            else:
                most = max(units, self.most_units) * len(store.reaches)
                allocator = PageAllocator(min(units * self._drafter_pages(store), most))
                groups += [CacheGroup(allocator, reach, PAGE_SIZE) for reach in store.reaches]
                indices = range(len(own), len(groups))
            drafter = Placement(allocator.pages, indices, len(groups), stored)
            nbytes += allocator.pages * store.page_bytes
        pool = PagePool(
            groups, units, PAGE_SIZE, LEAST_CHUNK // PAGE_SIZE, store.lookahead if store else 0, slots
        )
        return Layout(
            pool, Placement(pages, own, len(groups), stored), drafter, pool.longest(self.context), nbytes
        )

    def _slots(self, nbytes: int) -> int:
        if not self.state_bytes:
            return 0
        most = LEAST_SLOTS + SLOTS_A_SEQUENCE * self.max_batch
        return min(max(nbytes // self.state_bytes, LEAST_SLOTS), most)

    def _host_group(self, store: StoreSpec) -> int | None:
        """A group of the model's by whose page ids the drafter can keep its state, and so need no table.

        It then has room for the ids of the model's other groups too, which a large store would waste.
        """
        if len(store.reaches) > 1 or (len(self.model.reaches) > 1 and not store.small):
            return None
        return next((i for i, reach in enumerate(self.model.reaches) if reach.covers(store.reaches[0])), None)

    def _drafter_pages(self, store: StoreSpec) -> int:
        """For each unit. A small store gets enough that it runs out no sooner than the model's windows."""
        if self._host_group(store) is not None:
            return len(self.model.reaches)
        if not store.small:
            return len(store.reaches)
        longest = max(min(reach.keys or self.context, self.context) for reach in store.reaches)
        shortest = min(reach.keys or self.context for reach in self.model.reaches)
        return len(store.reaches) * cdiv(cdiv(longest, PAGE_SIZE), max(shortest // PAGE_SIZE, 1))
