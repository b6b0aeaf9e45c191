"""An early warning: a pause far longer than this job's usual ones, long before the hang timeout."""

import re

from rankscope._base.text import seconds
from rankscope._diagnosis import stalls
from rankscope._diagnosis.absence import (
    awaits_answers,
    find_absence,
    longest_pause_s,
    unusual_pause_s,
)
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Finding

_MIN_STEPS = 10
# Below this share of a core, a thread is blocked: waking ten times a second takes more.
_BLOCKED_CPU_SHARE = 0.0002
# Work that is known to be long, by the files and functions on the stack.
_EXPECTED = re.compile(
    r"torch/(serialization|_dynamo/(?!eval_frame)|_inductor|utils/cpp_extension)|triton/"
    r"|distributed/checkpoint|safetensors"
    r"| in \w*(save|checkpoint|ckpt|upload|compil|eval|valid|predict|generate|infer)\w*$"
    r"| in (\w*_)?test(_\w*)?$",
    re.IGNORECASE,
)


def _is_at_work(rank: Rank) -> bool:
    """It computes, reads or writes, or is in code that is known to take long."""
    frames = [f for f in rank.stack.frames if "torch/utils/checkpoint.py" not in f]
    if any(map(_EXPECTED.search, frames)):
        return True
    share = rank.stack.cpu_share
    return rank.condition == "running" and (share is None or share > _BLOCKED_CPU_SHARE)


def detect(evidence: Evidence) -> list[Finding]:
    if evidence.final or not evidence.hang_timeout:
        return []
    patience = unusual_pause_s(evidence)
    trained = (rank.moves >= 4 or rank.steps >= _MIN_STEPS for rank in evidence.ranks)
    if not any(rank.idle_s >= patience for rank in evidence.ranks) or not any(trained):
        return []
    absence = find_absence(evidence, patience)
    if absence is None or not absence.waiters or len(absence.suspects) == 0:
        return []
    first = absence.suspects[0]
    error = stalls.blocking_error(first)
    if not error and any(map(_is_at_work, absence.suspects)):
        return []
    if known := evidence.open("long_pause"):
        return known
    if awaits_answers(evidence, absence, patience):
        return []
    ranks = stalls.numbers(absence.suspects)
    parts = [f"{first.name} {f'{error.words}, and ' if error else ''}has not moved"]
    parts += [*stalls.whereabouts(first), *stalls.who_waits(evidence, absence.waiters, ranks)]
    usual = f"no earlier pause was over {seconds(max(longest_pause_s(evidence), 1))}"
    return [
        Finding(
            "long_pause",
            "warning",
            f"a pause of {seconds(absence.idle_s)}, where {usual}: {'; '.join(parts)}",
            f"Look at that line now. It counts as a hang after {seconds(evidence.hang_timeout)}.",
            ranks=ranks,
            details=stalls.waits(evidence, ranks, absence.idle_s),
        )
    ]
