"""Starts rankscope in a worker. The agent puts this folder first on the worker's PYTHONPATH."""

import importlib
import os
import sys


def _boot() -> None:
    # Leave no trace, so that the worker's own subprocesses start as they would have.
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    rest = [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != here]
    if rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)

    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)  # The user's own, which this file was hiding.
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        try:
            from rankscope._launchers.torchrun.worker import start
        except Exception as error:
            problem = f"cannot be imported by {sys.executable} ({error})"
            print(f"rankscope: {problem}; only this worker's output is observed", file=sys.stderr)
        else:
            start()


_boot()
