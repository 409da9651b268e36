"""`samebits verify`."""

from typing import Annotated

import typer
from rich.console import Console
from rich.markup import escape
from rich.table import Table

from samebits.cli.options import EngineOptions
from samebits.verify import Verifier

STYLES = {"pass": "green", "fail": "bold red", "skip": "yellow"}


def verify(
    engine: EngineOptions,
    requests: Annotated[
        int | None, typer.Option(min=4, help="Requests in the crowd. By default 200, or 12 on the CPU.")
    ] = None,
) -> None:
    """Check on this model and machine that batching, caching and speculation change no bit."""
    verifier = Verifier(**engine.keywords(), requests=requests)
    revision = f", revision {verifier.revision}" if verifier.revision else ""
    table = Table(
        "Check", "Result", "Detail", title=escape(f"{engine.model}, {verifier.fingerprint}{revision}")
    )
    failures = 0
    with Console(stderr=True).status("Verifying") as status:
        for name, check in verifier.checks().items():
            status.update(name)
            result, detail = check()
            table.add_row(name, f"[{STYLES[result]}]{result}", escape(detail))
            failures += result == "fail"
    Console().print(table)
    if failures:
        raise ValueError(f"{failures} of {table.row_count} checks failed")
