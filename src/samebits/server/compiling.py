"""Turns for the requests that compile a grammar, so that a quick one does not wait for slow ones."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from samebits.grammar.threads import SLOW_SECONDS

# A compile cannot be stopped, and takes one of Starlette's 40 threads. The rest are left for other requests.
MAX_COMPILING = 24
# A turn begins with a chat's template, which takes the GIL from the engine, so only a few begin at once.
MAX_BEGINNING = 4


class CompileTurns:
    """Only the event loop touches it."""

    def __init__(self) -> None:
        self._compiling = asyncio.Semaphore(MAX_COMPILING)
        self._beginning = asyncio.Semaphore(MAX_BEGINNING)

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """One that proves slow goes on, and lets the next begin."""
        async with self._compiling:
            await self._beginning.acquire()
            with contextlib.ExitStack() as begun:
                begun.callback(self._beginning.release)
                timer = asyncio.get_running_loop().call_later(SLOW_SECONDS, begun.close)
                begun.callback(timer.cancel)
                yield
