"""Ranks of one role that differ in their code, versions or settings."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rankscope._base.text import rank_list
from rankscope._diagnosis.peers import odd_ones, ranks_of, row_of, split_by
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Finding
from rankscope._model.parts.environment import Environment, Mismatch, SettingRow

Member = tuple[Rank, Environment]

_UNSET = "not set"
_HARMLESS_VERSIONS = ("python", "numpy")
# These name a host's own devices and files, or only say what it logs.
_OWN_VARIABLE = re.compile(
    "IFNAME|_HCA|GID_INDEX|HOSTID|COMM_ID|DEBUG|TRACE|DUMP|_FILE$|_DIR$|_PATH$"
)
_OWN_ARGUMENT = re.compile(
    r"rank|node|local|host|addr|port|url|init.method|device|gpu|cuda|seed|shard|index|worker|thread"
    r"|(?<![a-z])(id|name|dir|out|output|log\w*|save|tag)(?![a-z])|cache|tmp|master|main"
    r"|verbose|quiet|debug|profil|progress|tqdm|wandb|tensorboard|report",
    re.IGNORECASE,
)
_PATIENCE_S = 10
_MAX_TOLD, _MAX_ROWS = 3, 16
_ADVICE = {
    "version": "Use the same image and driver on every host.",
    "variable": "Set NCCL's variables in one place for all hosts: ranks that disagree can hang.",
    "code": "Copy the same code to every host.",
    "argument": "Start every node with the same arguments.",
    "optimizer": "Give every rank's optimizer the same settings, or the replicas drift apart.",
}


class Difference(NamedTuple):
    kind: str
    setting: str
    subsets: list[list[Member]]
    values: list[str]


def detect(evidence: Evidence) -> list[Finding]:
    """One finding for each role. It is told again if more differs once training has begun."""
    known = {finding.key: finding for finding in evidence.open("environment")}
    for members in split_by(evidence.having(Environment), lambda each: each[0].role):
        role = members[0][0].role
        expected = sum(rank.role == role for rank in evidence.ranks)
        stages = split_by(members, lambda each: each[1].is_training)
        is_complete = len(stages[0]) == expected and not evidence.unheard
        # The others may never get as far, or may not train at all.
        is_overdue = evidence.final or members[0][1].age_s >= _PATIENCE_S + 2 * evidence.delay_s
        if not (is_complete or (is_overdue and role not in known)):
            continue
        if differences := [each for stage in stages for each in _differences(stage)]:
            known[role] = _finding(differences, role)
    return list(known.values())


def _differences(members: Sequence[Member]) -> Iterator[Difference]:
    """Scripts, arguments and optimizers may differ by design, except among data-parallel peers."""
    versions = _compare("version", members, lambda part: part.versions)
    yield from (each for each in versions if each.setting not in _HARMLESS_VERSIONS)
    variables = _compare("variable", members, lambda part: part.variables, _UNSET)
    yield from (each for each in variables if not _OWN_VARIABLE.search(each.setting))
    for same_script in split_by(members, lambda each: each[1].script):
        yield from _compare("code", same_script, lambda part: part.files)
    for peers in split_by((each for each in members if each[1].group), lambda each: each[1].group):
        if scripts := list(_compare("code", peers, lambda part: {"the script": part.script})):
            yield from scripts
        else:
            arguments = _compare("argument", peers, lambda part: part.arguments, _UNSET)
            yield from (each for each in arguments if not _is_by_design(each))
        yield from _compare("optimizer", peers, lambda part: part.optimizer)


def _compare(
    kind: str,
    members: Sequence[Member],
    settings: Callable[[Environment], dict[str, str]],
    if_missing: str | None = None,
) -> Iterator[Difference]:
    """Without `if_missing`, only the ranks that have a setting are compared in it."""
    variants = split_by(members, lambda each: tuple(settings(each[1]).items()))
    if len(variants) < 2:
        return
    for name in dict.fromkeys(name for each in variants for name in settings(each[0][1])):
        subsets: dict[str, list[Member]] = {}
        for variant in variants:
            if (value := settings(variant[0][1]).get(name, if_missing)) is not None:
                subsets.setdefault(value, []).extend(variant)
        if len(subsets) > 1:
            values = sorted(subsets, key=lambda value: -len(subsets[value]))
            yield Difference(kind, name, [subsets[value] for value in values], values)


def _is_by_design(argument: Difference) -> bool:
    """Whether it says which rank this is, or where this host keeps its files."""
    if _OWN_ARGUMENT.search(argument.setting):
        return True
    if len({value.rstrip("/").rpartition("/")[2] for value in argument.values}) == 1:
        return True
    hosts = {rank.host for subset in argument.subsets for rank, _ in subset}
    if len(argument.values) >= max(len(hosts), 3):
        return True
    numbers = [
        {int(n) for n in re.findall(r"(?<![\d.])\d{1,9}(?!\d|\.\d)", v)} for v in argument.values
    ]
    pairs = [
        (part.places, own)
        for c, own in zip(argument.subsets, numbers, strict=True)
        for _, part in c
    ]
    kinds = range(min(len(places) for places, _ in pairs))
    return any(all(places[kind] in own for places, own in pairs) for kind in kinds)


def _hosts(members: Sequence[Member]) -> str:
    hosts = list(dict.fromkeys(rank.host for rank, _ in members))
    return ", ".join(hosts[:4]) + (f" and {len(hosts) - 4} more" if len(hosts) > 4 else "")


def _told(difference: Difference) -> str:
    (usual, odd), setting = difference.subsets[:2], difference.setting
    who = f"{rank_list(ranks_of(odd))} on host {_hosts(odd)}"
    others = (
        "the others"
        if len(difference.subsets) == 2 and len(usual) > 1
        else rank_list(ranks_of(usual))
    )
    if difference.kind == "code" and setting != "the script":
        return f"{setting} on {who} is not the same file as on {others}"
    return f"{setting} is {difference.values[1]} on {who}, and {difference.values[0]} on {others}"


def _finding(differences: Sequence[Difference], role: str) -> Finding:
    told = list({each.setting: each for each in reversed(differences)}.values())[::-1]
    summary = "the ranks are not set up alike: " + "; ".join(map(_told, told[:_MAX_TOLD]))
    summary += f"; and {len(told) - _MAX_TOLD} more" if len(told) > _MAX_TOLD else ""
    odd = sorted({rank for each in differences for rank in ranks_of(odd_ones(each.subsets))})
    rows = [
        SettingRow(*row_of(subset), each.setting, value, _hosts(subset))
        for each in told
        for subset, value in list(zip(each.subsets, each.values, strict=True))[:4]
    ]
    return Finding(
        "environment_mismatch",
        "warning",
        summary,
        " ".join(dict.fromkeys(_ADVICE[each.kind] for each in told)),
        "code",
        odd,
        bool(odd),
        Mismatch(rows[:_MAX_ROWS]),
        role,
        role=role,
    )
