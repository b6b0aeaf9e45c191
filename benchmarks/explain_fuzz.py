"""Damages logs and dumps at random, and looks for one that makes `explain` raise or take long."""

import argparse
import logging
import pickle
import random
import sys
import time
from pathlib import Path

from rankscope._explain import Unreadable
from support import corpus, logs
from support.explained import explained
from support.simulated import Recorder

SLOW_S = 2.0


def damage(draw: random.Random, data: bytes, others: list[bytes]) -> bytes:
    for _ in range(draw.randint(1, 8)):
        at, length = draw.randrange(len(data) + 1), draw.choice((1, 2, 5, 40, 500))
        other = draw.choice(others)
        inserted = draw.choice(
            (
                b"",
                draw.randbytes(draw.randint(1, 4)),
                data[at : at + draw.randint(1, 12)] * draw.choice((2, 50, 1300)),
                other[(start := draw.randrange(len(other))) : start + 2000],
                str(draw.choice((-1, 0, 999999, 10**30))).encode(),
            )
        )
        data = data[:at] + inserted + data[at + length * draw.randrange(2) :]
    return data


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="more logs to start from")
    parser.add_argument("--seconds", type=float, default=120)
    options = parser.parse_args()
    texts = [logs.CRASH, "".join(map(logs.timed_out, range(3))) + logs.told_of_timeout(3, 1, 1)]
    texts += [run["log"] for run in corpus.stored_logs() if run["log"]]
    samples = [text.encode() for text in texts] + [p.read_bytes()[-60_000:] for p in options.files]
    recorder = Recorder({"0": [0, 1]}).train().batch().call(stage="queued")
    samples += [pickle.dumps({"version": "2.9"} | recorder.dump)] * (len(samples) // 10 + 1)
    swallowed: list[logging.LogRecord] = []
    logging.getLogger("rankscope").addFilter(swallowed.append)
    logging.getLogger("rankscope").addHandler(logging.NullHandler())
    give_up, seed, slowest_s, bad = time.monotonic() + options.seconds, 0, 0.0, 0
    while time.monotonic() < give_up:
        draw, began = random.Random(seed := seed + 1), time.process_time()
        try:
            explained(trace_0=damage(draw, draw.choice(samples), samples))
            problem = swallowed and swallowed.pop().getMessage()
        except Unreadable:
            problem = None
        except Exception as error:
            problem = repr(error)
        slowest_s = max(slowest_s, took_s := time.process_time() - began)
        if problem or took_s > SLOW_S:
            bad += 1
            print(f"seed {seed}: {problem or f'{took_s:.1f} s'}", flush=True)
    print(f"{seed:,} inputs, {bad} bad; the slowest took {slowest_s:.2f} s")
    return int(bad > 0)


if __name__ == "__main__":
    sys.exit(main())
