"""When the event loop hears of updates, and how those that pile up are joined."""

import asyncio
from types import SimpleNamespace

import pytest

import samebits as sb

pytest.importorskip("fastapi")

from samebits.mailbox import MAX_JOINED
from samebits.server.orders import Order
from samebits.server.samples import Samples

HOUR = 3600.0


def run(scene, rest, n=1):
    """The scene gets a function that sends a token as the engine would, and one that awaits an update."""

    async def main():
        callbacks = []
        samples = Samples(n, None if rest is None else lambda: rest, on_end=lambda: None)
        llm = SimpleNamespace(
            submit=lambda prompt, params, on_update, cache_scope: callbacks.append(on_update)
        )
        all(samples.submit(llm, lambda: Order({"prompt": [1]}, sb.SamplingParams(n=n), 0), None))

        def send(token, index=0, last=False):
            done = sb.Completion("", [], [], "length", 0, [1]) if last else None
            callbacks[0](sb.Update(index, f"{token} ", [token], [-token], [[(token, 0.0)]], done))

        updates = samples.updates()
        await asyncio.wait_for(scene(send, lambda: asyncio.ensure_future(anext(updates))), 60)

    asyncio.run(main())


def test_the_first_and_last_tokens_wait_for_no_rest_and_those_between_are_joined():
    async def scene(send, receive):
        send(0)
        assert (await receive())[1].token_ids == [0]
        second = receive()
        send(1)
        await asyncio.sleep(0.02)
        assert not second.done()
        send(2, last=True)
        _, update = await second
        assert update[:5] == (0, "1 2 ", [1, 2], [-1, -2], [[(1, 0.0)], [(2, 0.0)]]) and update.completion

    run(scene, HOUR)


@pytest.mark.parametrize("pause", [0, 0.02])
def test_a_token_goes_out_with_no_other_behind_it_whether_it_comes_in_a_rest_or_after(pause):
    async def scene(send, receive):
        for token in range(3):
            update = receive()
            await asyncio.sleep(pause)
            send(token)
            assert (await update)[1].token_ids == [token]

    run(scene, 0.005)


def test_a_backlog_keeps_its_samples_apart_and_its_events_short():
    async def scene(send, receive):
        for token in range(MAX_JOINED + 1):
            send(token, 0)
            send(token, 1)
        got = [await receive() for _ in range(4)]
        parts = [list(range(MAX_JOINED)), [MAX_JOINED]]
        assert [(i, update.token_ids) for i, update in got] == [(i, part) for i in (0, 1) for part in parts]

    run(scene, HOUR, n=2)


def test_a_whole_answer_hears_only_of_its_first_and_last_tokens():
    async def scene(send, receive):
        for token in range(5):
            send(token, last=token == 4)
        assert (await receive())[1].token_ids == [0, 4]

    run(scene, None)
