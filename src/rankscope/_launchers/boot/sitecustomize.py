"""Starts rankscope in a worker. The launcher puts this folder first on the worker's PYTHONPATH."""

import os
import sys


def _boot() -> None:
    private_imports = __import__("rankscope_private_imports").PrivateImports()
    del sys.modules["rankscope_private_imports"]
    # Take this folder off the paths, so that the worker's subprocesses start without rankscope.
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    # Under `rankscope exec`, this may be a launcher such as `conda run`, whose children need us.
    may_be_launcher = "_RANKSCOPE_COMMAND" in os.environ
    if not may_be_launcher:
        entries = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
        rest = [entry for entry in entries if entry != here]
        if rest:
            os.environ["PYTHONPATH"] = os.pathsep.join(rest)

    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # Run the user's own `sitecustomize`, which this file was hiding.
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        with private_imports:
            try:
                from rankscope._launchers.startup import start
            except Exception as error:
                problem = f"cannot be imported by {sys.executable} ({error})"
                if not may_be_launcher:
                    print(f"rankscope: {problem}; only its output is observed", file=sys.stderr)
            else:
                start()


_boot()
