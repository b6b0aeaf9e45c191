"""The `rankscope` command. Each subcommand is the `main` of the module with its name."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from rankscope._base.text import printable


class CommandError(Exception):
    """A mistake that the user can fix. It is reported without a traceback."""


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[:1] == ["run"]:  # Everything after it is torchrun's to parse.
        from rankscope._cli.run import main as run

        return run(argv[1:])
    line = argv[2:] if argv[1:2] == ["--"] else argv[1:]
    if argv[:1] == ["exec"] and line and (argv[1] == "--" or argv[1][:1] != "-"):
        from rankscope._cli.exec import main as execute

        return execute(line)
    from rankscope._cli.arguments import parser

    arguments = parser().parse_args(argv)

    from rankscope._export.journal.frames import NewerFormat
    from rankscope._report.reading.directories import NoJournal

    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal may not be able to encode all text.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = import_module(f"rankscope._cli.{arguments.command}").main(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has left, as under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (CommandError, NoJournal, NewerFormat, OSError) as error:
        print(f"rankscope {arguments.command}: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
