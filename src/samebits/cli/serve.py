"""`samebits serve`."""

import ipaddress
import sys
from typing import Annotated

import typer

from samebits.cli.options import EngineOptions
from samebits.server.limits import Limits


def serve(
    engine: EngineOptions,
    host: Annotated[str, typer.Option(help="0.0.0.0 serves other machines too.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    name: Annotated[
        str | None, typer.Option(help="What clients call the model. By default, as given to --model.")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="SAMEBITS_API_KEY", help="The bearer token that clients must send.")
    ] = None,
    max_body_bytes: Annotated[int, typer.Option(help="The largest request.")] = Limits.max_body_bytes,
    max_queue: Annotated[
        int, typer.Option(help="The most samples that run or wait. More get status 429.")
    ] = Limits.max_queue,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    try:
        from samebits.server.app import create_app
        from samebits.server.listen import bind, create_server, url_of
    except ModuleNotFoundError as error:
        raise ValueError(f"serve needs {error.name}, which pip install 'samebits[server]' adds") from error

    limits = Limits(max_body_bytes=max_body_bytes, max_queue=max_queue)
    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        raise ValueError("--api-key must be ASCII, not empty, and without spaces")
    with bind(host, port) as bound:
        if api_key is None and not ipaddress.ip_address(bound.getsockname()[0]).is_loopback:
            print(f"Anyone who can reach {host} can use this server; consider --api-key.", file=sys.stderr)
        llm, name = engine.load(), name or engine.model
        server = create_server(create_app(llm, name, api_key, limits))
        bound.listen()
        print(
            f"Serving {name} at {url_of(bound)}/v1 (context {llm.context}, fingerprint {llm.fingerprint})",
            file=sys.stderr,
        )
        server.run([bound])
