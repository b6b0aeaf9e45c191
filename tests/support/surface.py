"""The public names and their parameters. As a script, it prints them for tests/releases."""

import enum
import importlib
import inspect
import json

MODULES = (
    *("", ".events", ".metrics", ".tail_log", ".testing", ".torchrun"),
    *(".compat.torchelastic", ".compat.tensorplay"),
)


def _parameters(value):
    is_ours = getattr(value, "__module__", "").startswith("rankscope")
    if not (is_ours and callable(value)) or isinstance(value, enum.EnumMeta):
        return None
    found = inspect.signature(value).parameters.values()
    return [each.name + "=" * (each.default is not each.empty) for each in found]


def surface():
    found = {}
    for module in (importlib.import_module(f"rankscope{name}") for name in MODULES):
        for name in module.__all__:
            found[path := f"{module.__name__}.{name}"] = _parameters(value := getattr(module, name))
            own = vars(value) if inspect.isclass(value) else ()
            for member in (each for each in own if not each.startswith("_")):
                found[f"{path}.{member}"] = _parameters(getattr(value, member, None))
    return found


if __name__ == "__main__":
    rows = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in sorted(surface().items()))
    print("{\n" + ",\n".join(rows) + "\n}")
