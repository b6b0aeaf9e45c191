"""Writes the dashboards and the alert rules. Run it with `make dashboards`."""

from pathlib import Path

import alerts
import boards
import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder

HERE = Path(__file__).parent


def files() -> dict[Path, str]:
    encode = JSONEncoder(sort_keys=True, indent=1).encode
    rules = yaml.safe_dump(alerts.rules(), sort_keys=False, width=100)
    return {
        HERE / "dashboards/job.json": encode(boards.job().build()) + "\n",
        HERE / "dashboards/functions.json": encode(boards.functions().build()) + "\n",
        HERE / "dashboards/gpus.json": encode(boards.gpus().build()) + "\n",
        HERE.parent
        / "alerts.yaml": f"# Generated from grafana/alerts.py by `make dashboards`.\n{rules}",
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
