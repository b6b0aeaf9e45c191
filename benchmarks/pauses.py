"""The longest pause of a working rank's training thread, under torchrun and under rankscope."""

import argparse
import sys

from support import BIN
from support.jobs import FAULTY, RANKSCOPE_RUN, fresh_job, suspend

PARTS = ("accumulation", "slow_steps", "evaluation", "suspension", "reading", "one_long_pass")
LIMIT_S = 0.02


def longest_pauses(launcher: tuple, entries: int) -> dict[str, float]:
    strict = {"RANKSCOPE_HANG_TIMEOUT": 5, "RANKSCOPE_ON_HANG": "fail"}
    with fresh_job() as job:
        script = FAULTY.with_name("working_job.py")
        agent = job.node(script, *PARTS, launcher=launcher, TORCH_FR_BUFFER_SIZE=entries, **strict)
        suspend([agent], 7)
        ranks = [each["pauses"] for each in agent.printed()]
    return {part: max(each.get(part, 0.0) for each in ranks) for part in set().union(*ranks)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=20_000, help="in the full recorder")
    entries = parser.parse_args().entries
    plain, ours = (longest_pauses(each, entries) for each in ((BIN / "torchrun",), RANKSCOPE_RUN))
    for part in sorted(ours):
        print(
            f"{part}: {ours[part] * 1e3:.1f} ms, against {plain[part] * 1e3:.1f} ms under torchrun"
        )
    return int(max(ours.values()) > max(plain.values()) + LIMIT_S)


if __name__ == "__main__":
    sys.exit(main())
