"""Checks the running Compose stack from end to end. Run it with `make smoke`.

It starts the example job, and then asks Grafana, and through it each backend, what arrived.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import requests

ROOT = Path(__file__).parents[1]
GRAFANA = "http://127.0.0.1:3000"


def run_job(journal: str) -> dict:
    rankscope = [sys.executable, "-m", "rankscope"]
    env = os.environ | {
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318",
        "RANKSCOPE_DIR": journal,
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    launch = ["--standalone", "--nproc-per-node=2", "--max-restarts=1"]
    script = [str(ROOT / "examples/train.py"), "--crash-at=120"]
    subprocess.run([*rankscope, "run", *launch, *script], env=env, check=True)
    return json.loads(subprocess.check_output([*rankscope, "report", journal, "--json"]))


def ask(path: str, **parameters: str) -> dict:
    response = requests.get(GRAFANA + path, parameters, timeout=30)
    response.raise_for_status()
    return response.json()


def backend(uid: str, path: str, **parameters: str):
    return ask(f"/api/datasources/proxy/uid/{uid}{path}", **parameters)["data"]


def checks(report: dict) -> dict:
    job = f'job_id="{report["job_id"]}"'
    steps = f'sum(rankscope_steps_total{{{job}, job_attempt="1"}})'
    median = f"histogram_quantile(0.5, sum(rankscope_prof_duration_seconds{{{job}}}))"
    culprit = f'{{{job}}} | worker_verdict="culprit" | job_rank="1" |= "ValueError"'

    def value(query: str) -> float:
        return float(backend("prometheus", "/api/v1/query", query=query)["result"][0]["value"][1])

    def span_names() -> set[str]:
        [trace] = backend("jaeger", f"/api/traces/{report['trace_id']}")
        return {span["operationName"] for span in trace["spans"]}

    exemplars = {"query": f"rankscope_prof_duration_seconds{{{job}}}"}
    return {
        "Grafana has the dashboards": lambda: len(ask("/api/search", tag="rankscope")) == 3,
        "Prometheus has every step": lambda: value(steps) == 400,
        "Prometheus has native histograms": lambda: value(median) > 0,
        "Prometheus has exemplars": lambda: backend(
            "prometheus", "/api/v1/query_exemplars", **exemplars
        ),
        "Prometheus has the alerts": lambda: backend("prometheus", "/api/v1/rules")["groups"],
        "Loki has the culprit": lambda: backend("loki", "/loki/api/v1/query_range", query=culprit)[
            "result"
        ],
        "Jaeger has the trace": lambda: {"job", "rank 1 failed", "job succeeded"} <= span_names(),
    }


def main() -> int:
    with tempfile.TemporaryDirectory() as journal:
        pending = checks(run_job(journal))
    problems, deadline = {}, time.monotonic() + 120
    while pending and time.monotonic() < deadline:
        for name, check in list(pending.items()):
            try:
                if check():
                    print(f"ok    {name}")
                    del pending[name]
            except (requests.RequestException, LookupError, TypeError, ValueError) as error:
                problems[name] = repr(error)
        time.sleep(1)
    for name in pending:
        print(f"FAIL  {name}: {problems.get(name, 'not as expected')}")
    return 1 if pending else 0


if __name__ == "__main__":
    sys.exit(main())
