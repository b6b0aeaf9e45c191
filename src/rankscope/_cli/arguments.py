"""The command line's parser. `run` and `exec` bypass it, to start their job sooner."""

import math
import re
from argparse import PARSER, ArgumentParser, ArgumentTypeError

from rankscope import __version__
from rankscope._base.records import SEVERITY_TEXT

_NEWEST = "a journal's folder, or a job's id (default: the newest run)"
_MAX_PROFILED_STEPS = 1000  # The profiler keeps all its events in the job's memory.
_LEVELS = {text.lower(): number for number, text in SEVERITY_TEXT.items() if text}
_LEVELS |= {"warning": _LEVELS["warn"], "critical": _LEVELS["fatal"]}


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise ArgumentTypeError(f"expected a whole number of 0 or more, not {text!r}")
    return int(text)


def _amount(text: str) -> float:
    try:
        if 0 <= (value := float(text.removesuffix("%"))) < math.inf:
            return value
    except ValueError:
        pass
    raise ArgumentTypeError(f"expected a number of 0 or more, not {text!r}")


def _ranks(text: str) -> list[range]:
    matches = [re.fullmatch(r"\s*([0-9]+)(?:-([0-9]+))?\s*", part) for part in text.split(",")]
    found = [range(int(m[1]), int(m[2] or m[1]) + 1) if m else range(0) for m in matches]
    if not all(found):
        raise ArgumentTypeError(f"expected ranks such as 3 or 0,8-15, not {text!r}")
    return found


def _level(text: str) -> int:
    if text.lower() not in _LEVELS:
        raise ArgumentTypeError(f"expected one of {', '.join(_LEVELS)}, not {text!r}")
    return _LEVELS[text.lower()]


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        raise ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def _flag(command: ArgumentParser, name: str, purpose: str) -> None:
    command.add_argument(name, action="store_true", help=purpose)


def _logs(logs: ArgumentParser) -> None:
    add = logs.add_argument
    add("--rank", type=_ranks, action="extend", metavar="R", help="only these ranks, as 0,8-15")
    add("--attempt", type=_count, metavar="N", help="only this attempt, counted from 0")
    add("--level", type=_level, metavar="L", help="at least debug, info, warn, error or fatal")
    add("--grep", type=_pattern, metavar="RE", help="only records that match this regex")
    logs.add_argument("-f", "--follow", action="store_true", help="print until the job ends")
    _flag(logs, "--merge", "print a line once if several ranks wrote it")


def _steps(text: str) -> int:
    if not 1 <= (count := _count(text)) <= _MAX_PROFILED_STEPS:
        raise ArgumentTypeError(f"expected 1 to {_MAX_PROFILED_STEPS} steps, not {text}")
    return count


def _profile(profile: ArgumentParser) -> None:
    add = profile.add_argument
    add("--rank", type=_ranks, action="extend", metavar="R", help="only these ranks, as 0,8-15")
    add("--steps", type=_steps, default=3, metavar="N", help="how many steps (default: 3)")
    purpose = "the folder for the traces (default: ./rankscope-profiles)"
    add("--output", default="rankscope-profiles", metavar="DIR", help=purpose)
    purpose = "give up on a rank that makes no step for this long (default: 10 or more)"
    add("--timeout", type=_amount, metavar="SECONDS", help=purpose)


def _metrics(metrics: ArgumentParser) -> None:
    metrics.add_argument("--name", metavar="NAME", help="only this metric, such as loss")
    form = metrics.add_mutually_exclusive_group()
    form.add_argument("--csv", action="store_true", help="print CSV")
    form.add_argument("--json", action="store_true", help="print a JSON array, one row a line")


def _explain(explain: ArgumentParser) -> None:
    add = explain.add_argument
    purpose = "a log, a flight-recorder dump, a folder of them, or - for standard input"
    add("paths", metavar="PATH", nargs="+", help=purpose)
    _flag(explain, "--json", "print JSON")
    add("--html", metavar="FILE", help="also write a self-contained HTML report")
    add("--journal", metavar="DIR", help="also write a journal, for the other commands to read")


def _compare(compare: ArgumentParser) -> None:
    add = compare.add_argument
    add("a", metavar="A", nargs="?", help="a folder or a job's id (default: the run before B)")
    add("b", metavar="B", nargs="?", help=_NEWEST)
    _flag(compare, "--json", "print JSON")
    purpose = "exit with status 1 if B is worse than A by more than this, and more than noise"
    add("--fail-above", type=_amount, metavar="PERCENT", help=purpose)


def _runs(runs: ArgumentParser) -> None:
    add = runs.add_argument
    add("directories", metavar="DIR", nargs="*", help="default: RANKSCOPE_DIR, or ./rankscope-runs")
    action = runs.add_mutually_exclusive_group()
    action.add_argument("--json", action="store_true", help="print JSON")
    action.add_argument("--prune", action="store_true", help="delete old runs that have ended")
    purpose = "print the hosts that are blamed again and again, for sbatch --exclude"
    action.add_argument("--exclude", action="store_true", help=purpose)
    add("--keep", type=_count, metavar="N", help="prune all but the newest N")
    add("--older-than", type=_amount, metavar="DAYS", help="prune runs not written to for DAYS")
    _flag(runs, "--unsent", "also prune runs with data that has not reached the collector")
    _flag(runs, "--dry-run", "list the runs that would be pruned, and delete nothing")


def parser() -> ArgumentParser:
    root = ArgumentParser(
        prog="rankscope", description="Which rank failed, hung or lagged, and why."
    )
    root.add_argument("--version", action="version", version=f"rankscope {__version__}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose)

    def reading(name: str, purpose: str, one_job: bool = True) -> ArgumentParser:
        added = command(name, purpose)
        added.add_argument("directories", metavar="DIR", nargs="*", help=_NEWEST)
        if one_job:
            added.add_argument("--job", metavar="ID", help="which job in DIR (default: the newest)")
            purpose = "which of the job's worlds, if it has several (default: the one that trains)"
            added.add_argument("--role", help=purpose)
        return added

    command("run", "start a job with torchrun and observe it; takes torchrun's arguments")
    observed = command("exec", "run any command, and observe the ranks that it starts")
    observed.add_argument("line", metavar="COMMAND", nargs=PARSER)
    _explain(command("explain", "name the rank and the cause, from the logs of any PyTorch job"))
    report = reading("report", "explain what happened to a job, from its nodes' journals")
    _flag(report, "--json", "print JSON")
    report.add_argument("--html", metavar="FILE", help="also write a self-contained HTML report")
    top = reading("top", "watch a job: its state, its findings, and its ranks, the worst first")
    _flag(top, "--once", "print the view once and exit (the default in a pipe)")
    reading("stacks", "print the current Python stack of each rank on this host")
    _profile(reading("profile", "run torch's profiler on a running job's next steps, on this host"))
    _logs(reading("logs", "print a job's output, log records and events in time order"))
    _metrics(reading("metrics", "print a job's recorded values with their steps, one a row"))
    _compare(command("compare", "show what changed between two runs, and what is only noise"))
    _runs(command("runs", "list the runs, or prune the old ones"))
    replay = reading("replay", "send a journal's unsent data to the configured endpoint", False)
    _flag(replay, "--all", "also send what was sent before")
    patience = "give up after this long without progress (default: 30)"
    replay.add_argument("--timeout", type=float, default=30, metavar="SECONDS", help=patience)
    reading("dump", "print a journal as OTLP/JSON lines", False)
    command("doctor", "show the settings, and test logs, metrics and traces against the endpoint")
    return root
