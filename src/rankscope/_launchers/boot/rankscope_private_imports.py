"""Importing rankscope so that the job's own imports go as they would have without it.

What we import is taken out of `sys.modules` again. When the job asks for one of those names, the
usual search is made. If it ends at the same file, the job gets our copy. If not, it gets its own.
"""

import builtins
import os
import sys

_HAD_GC = "gc" in sys.modules
import gc  # noqa: E402

if not _HAD_GC:  # It is built in, so the job gets the same one by importing it again.
    del sys.modules["gc"]

# `typing` is not imported, because the job's folder may have its own module of that name.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# protobuf reads these variables on import. A job that changes them must get a fresh copy.
_READ_AT_IMPORT = {"google.protobuf": "PROTOCOL_BUFFERS_"}


def _variables(package: str) -> "dict[str, str]":
    prefix = _READ_AT_IMPORT.get(package)
    return {k: v for k, v in os.environ.items() if k.startswith(prefix)} if prefix else {}


def _is_namespace(module: "ModuleType") -> bool:
    return hasattr(module, "__path__") and getattr(module, "__file__", None) is None


class _RevealingLoader:
    """Puts our hidden copy of a package back, and leaves everything else to the real loader."""

    def __init__(self, loader: "Any", reveal: "Any") -> None:
        self._loader, self._reveal = loader, reveal

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def create_module(self, spec: "ModuleSpec") -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        self._reveal(module)


class PrivateImports:
    def __init__(self) -> None:
        self._packages: dict[str, dict[str, ModuleType]] = {}
        """Hidden modules, by their outermost package that is not a mere namespace."""
        self._imported: dict[str, set[str]] = {}
        self._variables: dict[str, dict[str, str]] = {}

    def __enter__(self) -> None:
        self._before, self._path, self._import = set(sys.modules), sys.path[:], builtins.__import__
        library = os.path.dirname(os.__file__)
        # A `json.py` on the job's PYTHONPATH must not replace the standard library's for us.
        sys.path.sort(key=lambda entry: entry not in (library, f"{library}/lib-dynload"))
        builtins.__import__ = self._note_import  # type: ignore[assignment]
        self._collected = gc.isenabled()
        gc.disable()  # Imports make many objects and little garbage.

    def _note_import(self, name: str, scope: "Any" = None, *rest: "Any", **named: "Any") -> "Any":
        # Note only module-level imports. The job may never call a function that has an import.
        if scope and "__name__" in scope and rest and rest[0] is scope:
            taken = (rest[1] if len(rest) > 1 else None) or ()
            wanted = self._imported.setdefault(scope["__name__"], set())
            wanted.update([name, *(f"{name}.{part}" for part in taken)])
        return self._import(name, scope, *rest, **named)

    def __exit__(self, *exc_info: object) -> None:
        builtins.__import__, sys.path[:] = self._import, self._path
        if not gc.get_freeze_count():
            # This moves our objects to the oldest generation, without running a collection.
            gc.freeze()
            gc.unfreeze()
        if self._collected:
            gc.enable()
        loaded = sys.modules.copy()  # Our threads have started, and may be importing.
        new = {name: module for name, module in loaded.items() if name not in self._before}
        for name, module in new.items():
            parts = name.split(".")
            outer = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
            if outer[0] in self._before and not _is_namespace(sys.modules[outer[0]]):
                continue  # It is already an attribute of a package that the job can see.
            package = next((n for n in outer if n in new and not _is_namespace(new[n])), None)
            if package:
                self._packages.setdefault(package, {})[name] = module
            del sys.modules[name]
        self._variables = {package: _variables(package) for package in self._packages}
        sys.meta_path.insert(0, self)

    def _search(self, name: str, path: "Any") -> "ModuleSpec | None":
        finders = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        return next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)

    def _is_ours(self, name: str, spec: "ModuleSpec | None") -> bool:
        # Another thread may have imported the package while this one searched for it.
        ours = getattr(self._packages.get(name, {}).get(name), "__spec__", None)
        same_file = spec is not None and ours is not None and spec.origin == ours.origin
        return same_file and self._variables[name] == _variables(name)

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        if name not in self._packages:
            return None
        spec = self._search(name, path)
        if spec and self._is_ours(name, spec):
            loader = spec.loader

            def reveal(placeholder: "ModuleType") -> None:
                if sys.modules.get(name) is placeholder and name in self._packages:
                    self._reveal(name)
                else:  # The job is loading a separate copy with `importlib`.
                    loader.exec_module(placeholder)  # type: ignore[union-attr]

            spec.loader = _RevealingLoader(loader, reveal)  # type: ignore[assignment]
        return spec

    def _reveal(self, package: str) -> None:
        modules = self._packages.pop(package)
        sys.modules.update(modules)
        if package == "rankscope":  # Our dependencies stay hidden, so the job can have its own.
            return
        # A real import would also load the package's dependencies. Reveal those that we hold.
        for name in {needed for module in modules for needed in self._imported.get(module, ())}:
            parts = name.split(".")
            for needed in (".".join(parts[:end]) for end in range(1, len(parts) + 1)):
                if needed in self._packages and self._would_get_ours(needed):
                    __import__(needed)

    def _would_get_ours(self, name: str) -> bool:
        parent = name.rpartition(".")[0]
        if parent:
            __import__(parent)
        path = getattr(sys.modules.get(parent), "__path__", None)
        return name in self._packages and self._is_ours(name, self._search(name, path))
