"""The client of the `server` suite. It runs as a script, with a GIL of its own and no torch to import.

Each line of input is a JSON list of request bodies. They are sent side by side to the loopback port that is
the script's argument, and their texts are printed as a JSON list.
"""

import contextlib
import http.client
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

MAX_REQUESTS = 256


def complete(port: int, body: dict[str, Any]) -> str:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"the server answered {response.status}: {response.read().decode()}")
        if body["stream"]:
            parts = [json.loads(line[len(b"data: ") :]) for line in response if line.startswith(b"data: {")]
        else:
            parts = [json.load(response)]
    return "".join(part["choices"][0]["text"] for part in parts)


if __name__ == "__main__":
    with ThreadPoolExecutor(MAX_REQUESTS) as pool:
        for line in sys.stdin:
            texts = pool.map(partial(complete, int(sys.argv[1])), json.loads(line))
            print(json.dumps(list(texts)), flush=True)
