"""The verdict on folders of flight-recorder dumps, by the reader and detectors of live jobs."""

import argparse
import json
import pickle
import re
from pathlib import Path

from rankscope._diagnosis.verdict import diagnose
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.parts import Parts
from rankscope._probes.flight_recorder import read_entries

STALLED_S = 600.0


class PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> None:
        raise pickle.UnpicklingError(f"a dump holds only plain data, and this has {module}.{name}")


def read_rank(path: Path) -> Rank:
    with path.open("rb") as file:
        dump = PlainData(file).load()
    groups = {name: json.loads(config["ranks"]) for name, config in dump["pg_config"].items()}
    number = int(re.findall(r"\d+", path.name)[-1])
    parts = Parts([read_entries("nccl", dump, groups)])
    return Rank(number, "unknown", "running", STALLED_S, True, parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="each with files named _dump_<rank>")
    for folder in parser.parse_args().folders:
        ranks = list(map(read_rank, folder.glob("_dump_*")))
        for finding in diagnose(Evidence(ranks, len(ranks), hang_timeout=STALLED_S)):
            print(f"{folder.name}: {finding.ranks}: {finding.summary}")


if __name__ == "__main__":
    main()
