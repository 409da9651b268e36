"""`samebits serve`."""

import gc
import ipaddress
import os
import sys
from typing import Annotated

import typer

from samebits.cli.options import EngineOptions
from samebits.server.limits import Limits

KEY_VARIABLE = "SAMEBITS_API_KEY"


def serve(
    engine: EngineOptions,
    host: Annotated[str, typer.Option(help="0.0.0.0 serves other machines too.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    name: Annotated[
        str | None, typer.Option(help="What clients call the model. By default, as given to --model.")
    ] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(envvar=KEY_VARIABLE, help="A bearer token that clients may send. Repeatable."),
    ] = None,
    allowed_host: Annotated[
        list[str] | None,
        typer.Option(help="A name by which clients reach the server, as through a proxy. Repeatable."),
    ] = None,
    max_body_bytes: Annotated[int, typer.Option(help="The largest request.")] = Limits.max_body_bytes,
    max_queue: Annotated[
        int, typer.Option(help="The most samples that run or wait. More get status 429.")
    ] = Limits.max_queue,
    max_reply_tokens: Annotated[
        int, typer.Option(help="The most tokens of prompt and answer, over a request's samples.")
    ] = Limits.max_reply_tokens,
    max_reply_logprobs: Annotated[
        int, typer.Option(help="The most log-probabilities in a reply.")
    ] = Limits.max_reply_logprobs,
    client_timeout: Annotated[
        int, typer.Option(help="The seconds that a client has to send a request, or to read more of a reply.")
    ] = Limits.client_timeout,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    try:
        from samebits.server.app import create_app
        from samebits.server.hosts import host_patterns
        from samebits.server.listen import bind, create_server, url_of
    except ModuleNotFoundError as error:
        raise ValueError(f"serve needs {error.name}, which pip install 'samebits[server]' adds") from error

    limits = Limits(
        max_body_bytes=max_body_bytes,
        max_queue=max_queue,
        max_reply_tokens=max_reply_tokens,
        max_reply_logprobs=max_reply_logprobs,
        client_timeout=client_timeout,
    )
    # The variable is split at spaces, so one that is all spaces would otherwise leave the server open.
    keys = api_key or ([""] if os.environ.get(KEY_VARIABLE) else None)
    if not all(key.isascii() and key.split() == [key] for key in keys or ()):
        raise ValueError("--api-key must be ASCII, not empty, and without spaces")
    hosts = list(allowed_host or ())
    if (hosts or not keys) and ":" not in host:
        hosts.append(host)
    host_patterns(hosts)  # A mistake shows before the model loads.
    with bind(host, port) as bound:
        if keys is None and not ipaddress.ip_address(bound.getsockname()[0]).is_loopback:
            print(f"Anyone who can reach {host} can use this server; consider --api-key.", file=sys.stderr)
        llm, name = engine.load(), name or engine.model
        server = create_server(create_app(llm, name, keys, limits, hosts))
        # A full collection holds the GIL, and would otherwise walk every object of torch and transformers.
        gc.collect()
        gc.freeze()
        bound.listen()
        facts = f"context {llm.context}, fingerprint {llm.fingerprint}, revision {llm.revision or 'unknown'}"
        print(f"Serving {name} at {url_of(bound)}/v1 ({facts})", file=sys.stderr)
        server.run([bound])
