"""The entry point: picks a command, and shows a failure as one message."""

import argparse
import sys
from collections.abc import Sequence
from importlib import metadata

from smidgen.commands import bench, quantize, serve
from smidgen.errors import SmidgenError
from smidgen.logs import show_logs
from smidgen.termination import write_termination_log


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="smidgen", description="Serve quantized language models.")
    parser.add_argument("--version", action="version", version=f"smidgen {metadata.version('smidgen')}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (serve, quantize, bench):
        command.add_parser(subparsers)
    args = parser.parse_args(argv)
    show_logs()
    try:
        return args.run(args)
    except SmidgenError as error:
        print(f"smidgen: error: {error}", file=sys.stderr)
        write_termination_log(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
