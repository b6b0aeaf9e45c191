"""Short names for the files and functions of the job."""

import os
import re
import sys
from functools import lru_cache

_MAX_NAME = 120
_LIBRARY_ROOT = re.compile(r".*(-packages|/lib(64)?/python3\.\d+t?)/")
_INLINE = re.compile(r"(\.<locals>)?\.<(listcomp|dictcomp|setcomp|genexpr|lambda)>")
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+?)_at_\d+$")


@lru_cache(maxsize=1024)
def short_path(file: str) -> str:
    """As short as still tells files apart, and the same wherever the job is checked out."""
    if root := _LIBRARY_ROOT.match(file):
        return file[root.end() :][-_MAX_NAME:]
    script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    folder = os.path.dirname(script) + "/"
    if len(folder) > 1 and file.startswith(folder):
        return file.removeprefix(folder)[-_MAX_NAME:]
    return "/".join(file.split("/")[-2:])[-_MAX_NAME:]


def plain_name(function: str) -> str:
    """A comprehension, and the rest of a function after a graph break, count as that function."""
    name = _INLINE.sub("", _RESUMED.sub(r"\1", function)).replace(".<locals>", "")
    return "<module>" if name != "<lambda>" and _INLINE.fullmatch(f".{name}") else name[-_MAX_NAME:]
