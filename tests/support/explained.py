"""Running `explain` in this process, on text."""

import tempfile
from pathlib import Path

from rankscope._base.masking.masker import Masker
from rankscope._explain.explanation import Explainer


def explained(content=None, **files):
    """One log, or several files by name. In a name, `__` stands for a slash."""
    with tempfile.TemporaryDirectory() as folder:
        for name, data in ({"job.log": content} if content is not None else files).items():
            path = Path(folder, name.replace("__", "/"))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data if isinstance(data, bytes) else data.encode(errors="replace"))
        return Explainer(Masker(), lambda done, total: None).explain([folder])
