"""What the tests of the commands share: the same sampling settings as options and as `SamplingParams`."""

import samebits as sb

SEEDED = ("--max-tokens", 5, "--temperature", 1, "--seed", 2)
PARAMS = sb.SamplingParams(max_tokens=5, temperature=1, seed=2)


def user(text):
    return {"role": "user", "content": text}
