"""The generated dashboards, and their queries as Grafana would send them."""

import json

import yaml

from support import ROOT

CONFIG = ROOT / "collector-config"
BOARDS = [json.loads(path.read_text()) for path in sorted(CONFIG.glob("grafana/dashboards/*.json"))]
_SOURCES = yaml.safe_load((CONFIG / "grafana/provisioning/datasources/rankscope.yaml").read_text())


def targets(source):
    return [
        (panel["title"], target)
        for board in BOARDS
        for panel in board["panels"]
        for target in panel.get("targets", ())
        if target["datasource"]["uid"] == source
    ]


def step_of(target):
    """The shortest step, in seconds. Grafana's `$__rate_interval` is then four of them."""
    default = _SOURCES["datasources"][0]["jsonData"]["timeInterval"]
    return int(target.get("interval", default).removesuffix("s"))


def substitute(expression, job="a-job", step=5, **variables):
    known = {"__rate_interval_ms": str(4000 * step), "__rate_interval": f"{4 * step}s"}
    known |= {"job": job, "__range": "1h", "function": "load", "role": ".*"}
    known |= {"rank": ".*", "severity": ".*", "{search:raw}": "", **variables}
    for name, value in known.items():
        expression = expression.replace(f"${name}", value)
    return expression
