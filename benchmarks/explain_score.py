"""Scores `rankscope explain` on a folder of logs and dumps, beside torchrun's "Root Cause".

The folder has an `expected.tsv`, with a row for each case: `path`; `status` (`failed`, `not failed`
or `any`); `ranks` (those of the first error finding, `none` or `any`); and `says`, an expression
that the finding's summary or advice must match.
"""

import argparse
import csv
import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path


def explain(path: Path) -> dict:
    command = [sys.executable, "-m", "rankscope", "explain", "--json", str(path)]
    done = subprocess.run(command, capture_output=True, text=True)
    refused = {"status": "unknown", "findings": [], "headlines": [done.stderr]}
    return json.loads(done.stdout) if done.returncode == 0 else refused


def has_ranks(row: dict, ranks: list[int]) -> bool:
    wanted = row["ranks"]
    return wanted == "any" or set(ranks) == set(map(int, re.findall(r"\d+", wanted)))


def grade(row: dict, answer: dict) -> str:
    first = next((each for each in answer["findings"] if each["severity"] == "error"), None)
    if row["status"] == "not failed":
        return "wrong" if first or answer["status"] == "failed" else "right"
    if first and not has_ranks(row, first["ranks"]) and first["ranks"]:
        return "wrong and certain" if first["certain"] else "wrong"
    is_right = (
        first
        and row["status"] in ("any", answer["status"])
        and has_ranks(row, first["ranks"])
        and re.search(row["says"] or "", f"{first['summary']} {first['advice']}", re.IGNORECASE)
    )
    return "right" if is_right else "vague"


def root_cause(path: Path) -> list[int]:
    text = path.read_text(errors="replace") if path.is_file() else ""
    return [int(n) for n in re.findall(r"Root Cause(?:.*\n){1,6}?.*rank +: (\d+)", text)[:1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    grades, torchrun = Counter(), Counter()
    with (folder / "expected.tsv").open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    for row in rows:
        answer = explain(folder / row["path"])
        grades[result := grade(row, answer)] += 1
        print(f"{result:18}{row['path']}: {answer['headlines'][0]}")
        if row["ranks"] != "any" and (blamed := root_cause(folder / row["path"])):
            torchrun[has_ranks(row, blamed)] += 1
    print(f"rankscope explain, of {len(rows)}: {dict(grades)}")
    print(f"torchrun's Root Cause has the ranks in {torchrun[True]} of {torchrun.total()} logs")


if __name__ == "__main__":
    main()
