"""The `rankscope` command. Each subcommand is the `main` of the module with its name."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from rankscope import __version__
from rankscope._base.text import printable


class CommandError(Exception):
    """A mistake that the user can mend, reported without a traceback."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankscope", description="Which rank failed, hung or lagged, and why."
    )
    parser.add_argument("--version", action="version", version=f"rankscope {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose)

    command("run", "torchrun, observed: takes all of torchrun's arguments")
    observed = command("exec", "run any command, observed: it, or what it starts, are the ranks")
    observed.add_argument("line", metavar="COMMAND", nargs=argparse.PARSER)
    report = command("report", "say what happened, from one or several nodes' journals")
    report.add_argument("directories", metavar="DIR", nargs="+")
    report.add_argument("--json", action="store_true", help="print JSON")
    report.add_argument("--html", metavar="FILE", help="also write a self-contained page")
    report.add_argument("--job", metavar="ID", help="the job to report on (default: the newest)")
    replay = command("replay", "send what is still unsent to the configured endpoint")
    replay.add_argument("directories", metavar="DIR", nargs="+")
    replay.add_argument("--all", action="store_true", help="also send what was sent before")
    replay.add_argument(
        "--timeout",
        type=float,
        default=30,
        metavar="SECONDS",
        help="give up after this long without progress (default: 30)",
    )
    dump = command("dump", "print a journal as OTLP/JSON lines")
    dump.add_argument("directories", metavar="DIR", nargs="+")
    command("doctor", "show the effective settings and try each signal against the endpoint")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[:1] == ["run"]:  # Everything after it is torchrun's to parse.
        from rankscope._cli.run import main as run

        return run(argv[1:])
    line = argv[2:] if argv[1:2] == ["--"] else argv[1:]
    if argv[:1] == ["exec"] and line and (argv[1] == "--" or argv[1][:1] != "-"):
        from rankscope._cli.exec import main as execute

        return execute(line)
    arguments = _parser().parse_args(argv)

    from rankscope._export.journal.frames import NewerFormat
    from rankscope._export.journal.reader import NoJournal

    try:
        status: int = import_module(f"rankscope._cli.{arguments.command}").main(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (CommandError, NoJournal, NewerFormat, OSError) as error:
        print(f"rankscope {arguments.command}: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
