"""The variable that holds an object, and the line that adds to it."""

import gc
import inspect
import linecache
import re
import sys
from collections.abc import Iterator
from itertools import islice
from types import CellType, FrameType, FunctionType, GetSetDescriptorType, ModuleType
from typing import Any, NamedTuple

from rankscope._base.interpreter import stacks

_MAX_DEPTH, _MAX_ITEMS, _MAX_FILES, _MAX_LINES = 3, 512, 200, 2
# A function that calls one of these may hold the very dictionary that `f_locals` would rewrite.
_USES_LOCALS = {"locals", "vars", "exec", "eval"}
_ADDS = r"\.(?:append|appendleft|extend|add|insert|update|setdefault|put|put_nowait|write)\("
_HOOKS = re.compile(r"_(\w+_hook)s")


class Name(NamedTuple):
    text: str
    """As `history`, `Model.outputs` or `stats['loss']`."""
    word: str
    """What the source code calls it."""
    file: str
    """Where it is defined."""
    line: int = 0
    """Set if it is a function's cache."""


def _locals(frame: FrameType) -> dict[str, Any]:
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    if _USES_LOCALS.intersection(frame.f_code.co_names):
        return {}
    found = dict(snapshot := frame.f_locals)
    if type(snapshot) is dict:  # Before Python 3.13, it would keep these values alive.
        snapshot.clear()
    return found


def attributes(value: object) -> dict[str, Any]:
    """An instance's own attributes, without running its `__getattr__` or a property."""
    slot = next((vars(c)["__dict__"] for c in type(value).__mro__ if "__dict__" in vars(c)), None)
    found = slot.__get__(value) if type(slot) is GetSetDescriptorType else None
    return found if type(found) is dict else {}


def file_of(kind: type) -> str:
    return str(_module_variables(kind.__module__).get("__file__") or "<unknown>")


def _module_variables(name: object) -> dict[str, Any]:
    module = sys.modules.get(name) if type(name) is str else None
    return (
        object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
    )


def _attribute(owner: object, word: str) -> Name:
    return Name(f"{type(owner).__name__}.{word}", word, file_of(type(owner)))


def variables() -> Iterator[tuple[Name, Any]]:
    """The variables of the user's running functions, and the attributes of the user's objects."""
    for frame in stacks.walk(sys._getframe()):
        if stacks.is_users(file := frame.f_code.co_filename):
            for word, value in islice((frame.f_globals | _locals(frame)).items(), _MAX_ITEMS):
                yield Name(word, word, file), value
                if stacks.is_users(file_of(type(value))):
                    for own, held in islice(list(attributes(value).items()), _MAX_ITEMS):
                        yield _attribute(value, own), held


def _key_of(value: object, mapping: dict[Any, Any]) -> Any:
    return next((k for k, v in list(islice(dict.items(mapping), 4096)) if v is value), None)


def _cached_function(holder: object) -> Name | None:
    function = attributes(holder).get("__wrapped__")
    if type(holder).__name__ != "_lru_cache_wrapper" or type(function) is not FunctionType:
        return None
    code = function.__code__
    return Name(f"lru_cache({function.__qualname__})", "", code.co_filename, code.co_firstlineno)


class Namer:
    """Each step up from an object to what refers to it scans the whole heap, so there are few."""

    def __init__(self) -> None:
        self._known: dict[int, Name] = {
            id(value): name for name, value in reversed(list(variables()))
        }
        self.most_items: int | None = None
        """Set if the object that was last named is an `lru_cache` with a `maxsize`."""

    def name(self, value: object, depth: int = _MAX_DEPTH) -> Name | None:
        if id(value) in self._known or not depth:
            return self._known.get(id(value))
        for holder in gc.get_referrers(value)[:16]:
            if found := self._name_in(holder, value, depth):
                return found
        return None

    def _name_in(self, holder: Any, value: object, depth: int) -> Name | None:
        kind = type(holder)
        if cache := _cached_function(holder):
            self.most_items = holder.cache_parameters()["maxsize"]
            return cache
        if issubclass(kind, type) and value is not holder and "__module__" in _as_dict(value):
            return Name(holder.__name__, "", file_of(holder))
        if kind is CellType:
            return _closure_variable(holder)
        if not issubclass(kind, dict):
            if attributes(holder) is value:
                return self._owner(holder, depth)
            word = _key_of(value, attributes(holder))
            return word and _member(self._owner(holder, depth), word)
        if type(key := _key_of(value, holder)) not in (str, int):
            return None
        if "__builtins__" in holder and "__name__" in holder:
            return Name(
                f"{holder['__name__']}.{key}", key, str(holder.get("__file__") or "<unknown>")
            )
        if outer := self.name(holder, depth - 1):
            if outer.word == "" or outer.text.endswith("."):
                return _member(outer, key)
            return outer._replace(text=f"{outer.text}[{key!r}]")
        return None

    def _owner(self, owner: object, depth: int) -> Name:
        """A library's object, such as a queue, goes by the user's name for it if it has one."""
        if id(owner) in self._known and not stacks.is_users(file_of(type(owner))):
            known = self._known[id(owner)]
            return known._replace(text=f"{known.text}.")
        return Name(type(owner).__name__, "", file_of(type(owner)))


def _as_dict(value: object) -> dict[Any, Any]:
    return value if type(value) is dict else {}


def _member(owner: Name, word: str) -> Name:
    is_hooks = _HOOKS.fullmatch(str(word))
    text = f"{owner.text.rstrip('.')}.{word}"
    return Name(text, word if is_hooks or not owner.word else owner.word, owner.file)


def _closure_variable(cell: CellType) -> Name | None:
    closures = [each for each in gc.get_referrers(cell) if type(each) is tuple]
    for function in gc.get_referrers(*closures) if closures else ():
        if type(function) is FunctionType:
            for word, each in zip(
                function.__code__.co_freevars, function.__closure__ or (), strict=True
            ):
                if each is cell:
                    return Name(word, word, function.__code__.co_filename)
    return None


def _users_files() -> list[str]:
    files = (_module_variables(name).get("__file__") for name in list(sys.modules))
    found = (f for f in files if type(f) is str and f.endswith(".py") and stacks.is_users(f))
    return list(islice(dict.fromkeys(found), _MAX_FILES))


def line_that_fills(name: Name) -> str:
    """It is found in the source, since tracing the job would slow it. Empty if several could be."""
    if name.line or not name.word:
        return f"{name.file.rpartition('/')[2]}:{name.line}" * bool(name.line)
    word = re.escape(name.word)
    if hooks := _HOOKS.fullmatch(name.word):
        adds, name = rf"\.register_(?:full_)?{hooks[1]}\(", name._replace(word=hooks[1])
    else:
        item = r"(?:\[[^=]*\]|\.setdefault\(.*\))"
        ways = (rf"{item}*(?:{_ADDS}|\s*\+=)", rf"{item}+\s*=[^=]", rf"\s*=[^=].*\b{word}\b")
        adds = rf"\b{word}(?:{'|'.join(ways)})"
    pattern = re.compile(rf"^[^#]*{adds}")
    # A library's variable shares its name with the user's only by chance.
    is_users = hooks or stacks.is_users(name.file)
    imported = _users_files() if is_users else []
    running = {frame.f_code.co_filename for frame in stacks.walk(sys._getframe())}
    likeliest_first = [name.file], [file for file in imported if file in running], imported
    for files in likeliest_first[bool(hooks) :]:
        found = [
            f"{file.rpartition('/')[2]}:{number}"
            for file in files
            for number, line in enumerate(linecache.getlines(file), 1)
            if name.word in line and len(line) < 500 and pattern.match(line)
        ]
        if found:
            return " or ".join(found) if len(found) <= _MAX_LINES else ""
    return ""
