"""Install rankscope into an environment that has other tools, and check that it changes none.

`make beside` runs this script with that environment's Python.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

TOOLS = ("logfire", "mlflow", "ray", "wandb")
PROGRAM = """
import logfire, mlflow, ray, wandb
import rankscope
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

spans = InMemorySpanExporter()
logfire.configure(
    send_to_logfire=False, console=False, additional_span_processors=[SimpleSpanProcessor(spans)]
)
rankscope.configure("global", directory="journal")

@rankscope.prof
def train_step(step):
    rankscope.put_metric("loss", 1 / step)

for step in range(1, 11):
    train_step(step)
rankscope.record(rankscope.Event("checkpoint_saved", rankscope.EventSource.WORKER))
assert rankscope.flush(60)
assert any("train_step" in span.name for span in spans.get_finished_spans())
"""


def python(*arguments: str, folder: str | None = None) -> str:
    # The tools must not report to their makers, nor rankscope to the developer's collector.
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("OTEL_", "RANKSCOPE_"))}
    variables |= {"DO_NOT_TRACK": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables |= {"RAY_USAGE_STATS_ENABLED": "0", "WANDB_ERROR_REPORTING": "false"}
    result = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=variables, capture_output=True, text=True
    )
    assert result.returncode == 0 and "rankscope: " not in result.stderr, result
    return result.stdout


def installed() -> set[str]:
    return set(python("-m", "pip", "list", "--format=freeze").splitlines())


def main() -> None:
    before = installed()
    python("-m", "pip", "install", "--quiet", "--no-compile", str(Path(__file__).parents[1]))
    after = installed()
    assert before <= after, f"pip replaced {sorted(before - after)}"
    python("-m", "pip", "check")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(PROGRAM)
        python("train.py", folder=folder)
        report = python("-m", "rankscope", "report", "journal", folder=folder)
        assert "train_step" in report and "loss" in report, report
        assert "checkpoint_saved" in python("-m", "rankscope", "dump", "journal", folder=folder)
    shown = (*TOOLS, "opentelemetry-sdk")
    print(f"All {len(before)} packages kept their versions, among them:", end=" ")
    print(*sorted(each for each in before if each.partition("==")[0] in shown))
    print("Added:", *sorted(after - before))


if __name__ == "__main__":
    main()
