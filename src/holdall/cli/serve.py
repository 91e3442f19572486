"""`holdall serve`: a model behind OpenAI's HTTP interface."""

from __future__ import annotations

from argparse import Namespace

from holdall.base.extras import require
from holdall.base.units import format_size
from holdall.cli.arguments import keywords
from holdall.cli.result import Result
from holdall.report.terminal import counted


def main(arguments: Namespace) -> Result:
    for module in ("starlette", "uvicorn"):
        require(module, "serve", "the server")
    from holdall.server.service import serve

    figures = serve(**keywords(arguments))
    peak = format_size(figures["measured_process_bytes"])
    return Result(figures, [f"answered {counted(figures['requests'], 'request')}; the process took {peak}"], True)
