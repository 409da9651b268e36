"""Good, bad and abandoned requests at once leave nothing behind, and do not disturb each other."""

import gc
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import samebits as sb
from tests.support.backends import forget_plans
from tests.support.engines import is_idle
from tests.support.serving import CHAT, COMPLETIONS, wait_until

pytestmark = [pytest.mark.large, pytest.mark.xdist_group("server")]

PROBE = {"max_tokens": 6, "temperature": 1.0, "seed": 3}


def resident_bytes():
    from prometheus_client import REGISTRY

    return REGISTRY.get_sample_value("process_resident_memory_bytes")


def visit(server, want, number):
    rng = random.Random(number)
    # Few enough starts that prefixes are shared, and enough that they are evicted.
    prompt = [rng.randrange(20)] * rng.randint(1, 100) + rng.choices(range(300), k=5)
    asked = {"prompt": prompt, "max_tokens": rng.randint(1, 6), "n": rng.randint(1, 2)}
    endless = asked | {"max_tokens": 400, "ignore_eos": True}
    match rng.choice(["probe", "whole", "stream", "chat", "bad", "bad batch", "dropped", "dropped stream"]):
        case "probe":
            (got,) = server.call(COMPLETIONS, {"prompt": "the fox", "logprobs": 0, **PROBE}).json["choices"]
            assert (got["text"], got["logprobs"]["token_logprobs"]) == (want.text, want.logprobs)
        case "whole":
            got = server.call(COMPLETIONS, asked | {"echo": rng.random() < 0.3, "logprobs": 1})
            assert len(got.json["choices"]) == asked["n"]
        case "stream":
            assert server.call(COMPLETIONS, asked | {"stream": True, "stop": "e"}).events[-1] == "[DONE]"
        case "chat":
            messages = [{"role": "user", "content": str(number)}]
            assert server.call(CHAT, {"messages": messages, "max_tokens": 3}).status == 200
        case "bad":
            assert server.call(COMPLETIONS, rng.choice([b"{", asked | {"top_p": 7}])).status == 400
        case "bad batch":
            assert server.call(COMPLETIONS, endless | {"prompt": [prompt, [-1]]}).status == 400
        case "dropped":
            with server.send(COMPLETIONS, endless):
                assert server.call("/health").status == 200
        case "dropped stream":
            with server.send(COMPLETIONS, endless | {"stream": True}) as connection:
                assert connection.getresponse().readline().startswith(b"data: ")


@pytest.mark.parametrize("count", [200, pytest.param(2000, marks=pytest.mark.slow)])
def test_pages_come_back_and_memory_is_flat(server, llm, count):
    (want,) = llm.generate(["the fox"], sb.SamplingParams(**PROBE))

    def after(numbers):
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(lambda number: visit(server, want, number), numbers))
        wait_until(lambda: not server.state.tasks and is_idle(llm))
        # Ops keep a plan for each shape that they meet, up to a limit that this does not reach.
        forget_plans()
        gc.collect()
        return sys.getallocatedblocks(), resident_bytes()

    # The first half warms everything up.
    (blocks, resident), (later_blocks, later_resident) = map(
        after, (range(count // 2), range(count // 2, count))
    )
    print(
        f"{later_blocks - blocks} more objects, {(later_resident - resident) / 2**20:.1f} MiB more resident"
    )
    assert later_blocks - blocks < 1000
    assert later_resident - resident < 32 << 20
