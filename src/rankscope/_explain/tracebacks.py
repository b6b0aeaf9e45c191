"""Putting Python's tracebacks back together, though the lines of several may be mixed."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from rankscope._base.interpreter import stacks
from rankscope._explain.attempt_log import Fate, Position, Raised
from rankscope._explain.prefixes import Speaker
from rankscope._model.finding import Citation
from rankscope._model.parts.errors import EarlierError, Error

KEYWORDS = ("Logging error", "Exception ignored", "Exception in thread", "terminated with the")
_HEADER = "Traceback (most recent call last)"
_FRAME = re.compile(
    r'File "([^"]{1,500})", line (\d{1,9})(?:, in (\S{1,200})|$)'
    r"|│ (/\S{1,500}\.py):(\d{1,9}) in (\S{1,200})"  # As rich prints it.
)
_EXCEPTION = re.compile(
    r"((?:[A-Za-z_][\w<>]{0,200}\.){0,12})([A-Za-z_]\w{0,400})(?:\(\w+\))?(?::(?: (.*))?)?"
)
_USUAL_NAME = re.compile(r"(Error|Exception|Interrupt|Exit|Timeout|Failure|Iteration)$")
_REPEATED = re.compile(r"(\w{4,60}?)\1+")
_CHAINS = ("During handling of the above exception", "The above exception was the direct cause")
_SPAWNED = re.compile(r"-- Process (\d{1,6}) terminated with the following error")
_LOG_RECORD = re.compile(r"\b(ERROR|WARN(ING)?|INFO|DEBUG|CRITICAL)\b|(^|\[)[EWI]\d{3,4} \d\d:")
_ENTRY_POINTS = ("<module>", "_run_module_as_main", "_bootstrap", "_wrap")
_LAUNCHER_FILES = re.compile(
    r"torch/distributed/(run|launch|launcher/api|elastic/agent/.*)\.py$|accelerate/commands/"
    r"|deepspeed/launcher/"
)
_MAX_LINES, _MAX_MESSAGE_LINES, _MAX_STRAY_LINES = 400, 40, 12


@lru_cache(256)
def _label_like(label: str) -> re.Pattern[str]:
    """A logger repeats its label on each line of a traceback, with other digits."""
    return re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", label.rstrip()))) + " ?")


@dataclass
class _Open:
    """A traceback whose exception has yet to come."""

    fate: Fate
    indent: int = 0
    earlier: Raised | None = None
    is_relayed: bool = False
    """It is the traceback of a loader's worker, inside the message of `earlier`."""
    local_rank: int | None = None
    has_header: bool = True
    frames: list[tuple[stacks.StackFrame, Citation]] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    unclosed: int = 1
    """How many processes have begun a traceback under this label, and not ended it."""
    stray_lines: int = 0
    owner: Raised | None = None
    """The first of their exceptions. It stands for those that are never recognized."""


@dataclass
class _Stream:
    """The state of one speaker's output."""

    open: _Open | None = None
    last: Raised | None = None
    label: str = ""
    message_lines: int = 0
    """How many more lines may belong to the message of `last`."""
    before: str = ""
    """The latest line that was not empty, and no part of a traceback."""


class Tracebacks:
    def __init__(self, raised: list[Raised]) -> None:
        self._raised = raised
        self._streams: dict[Speaker, _Stream] = {}

    def read(self, speaker: Speaker, text: str, by_torch: bool, place: Position) -> bool:
        """Whether the line is a part of a traceback."""
        stream = self._streams.get(speaker) or self._streams.setdefault(speaker, _Stream())
        if _HEADER in text:
            self._begin(stream, text, by_torch)
            return True
        if stream.label and (label := _label_like(stream.label).match(text)):
            text = text[label.end() :]
        frame = _FRAME.search(text) if 'File "' in text or "│" in text else None
        if frame and not stream.open and not stream.message_lines:  # The log's start was cut off.
            indent = max(len(text) - len(text.lstrip()) - 2, 0)
            stream.open = _Open("fatal" if by_torch else "unsure", indent=indent, has_header=False)
        if stream.open and self._continue(stream, stream.open, speaker, text, frame, place):
            return True
        stream.before = text.strip() or stream.before
        return self._extend_message(stream, text) or stream.before.startswith(_CHAINS)

    def is_chaining(self, speaker: Speaker) -> bool:
        """Whether the speaker's next traceback belongs to its last one."""
        return speaker in self._streams and self._streams[speaker].before.startswith(_CHAINS)

    def _begin(self, stream: _Stream, text: str, by_torch: bool) -> None:
        label, before = text.partition(_HEADER)[0], stream.before
        is_relayed = label.endswith("Original ")
        is_chained = before.startswith(_CHAINS) or (is_relayed and stream.last is not None)
        if stream.open and stream.open.has_header and not (by_torch or is_chained):
            stream.open.unclosed += 1  # Another process has begun, under the same label.
            stream.open.stray_lines = 0
            return
        label = label.removesuffix("Original ")
        fate: Fate = "fatal" if by_torch else "unsure"
        spawned = _SPAWNED.search(before)
        if is_chained and stream.last:
            fate = fate if stream.last.fate == "caught" and not label else stream.last.fate
        elif spawned:
            fate = "fatal"
        elif "--- Logging error ---" in before or "Exception ignored" in before:
            fate = "ignored"
        elif "Exception in thread" in before or "Exception in thread" in label:
            fate = "thread"
        elif _LOG_RECORD.search(label) or (not by_torch and _LOG_RECORD.search(before[:100])):
            fate = "caught"
        stream.label = label if label.strip() and len(label) < 200 else ""
        stream.open = _Open(
            fate,
            indent=0 if stream.label and label[0] != " " else len(label) - len(label.lstrip()),
            earlier=stream.last if is_chained else None,
            is_relayed=is_relayed,
            local_rank=int(spawned[1]) if spawned else None,
            lines=[f"{_HEADER}:"],
        )
        stream.before, stream.message_lines = "", 0

    def _continue(
        self,
        stream: _Stream,
        traceback: _Open,
        speaker: Speaker,
        text: str,
        frame: re.Match[str] | None,
        place: Position,
    ) -> bool:
        body = text.lstrip()
        if frame or len(text) - len(body) > traceback.indent or body[:1] in "│╰":
            if len(traceback.lines) >= _MAX_LINES:  # Keep both ends of a deep recursion.
                del traceback.lines[_MAX_LINES // 2]
            traceback.lines.append(text[traceback.indent :][:500])
            if frame:
                file, line, function = frame.group(1, 2, 3) if frame[1] else frame.group(4, 5, 6)
                where = (file, int(line), function or "<module>")
                traceback.frames[_MAX_LINES:] = []
                traceback.frames.append((where, place.citation))
                traceback.stray_lines = 0
            elif not traceback.has_header:
                traceback.stray_lines += 1
            if traceback.stray_lines <= _MAX_STRAY_LINES:
                return True
        elif found := _exception_in(body, is_sure=traceback.fate == "fatal"):
            self._end(stream, traceback, speaker, *found, place)
            return True
        traceback.stray_lines += 1
        if traceback.stray_lines > _MAX_STRAY_LINES:
            stream.open, stream.label = None, ""
        return False

    def _end(
        self,
        stream: _Stream,
        traceback: _Open,
        speaker: Speaker,
        kind: str,
        said: str,
        at: Position,
    ) -> None:
        frames = [frame for frame, _ in traceback.frames]
        text = "\n".join([*traceback.lines, f"{kind}: {said}"])
        error = Error("printed", kind, said, 0.0, stacks.locate(frames), text)
        fate = traceback.fate
        if (
            fate == "unsure"
            and traceback.has_header
            and frames
            and frames[0][2] not in _ENTRY_POINTS
        ):
            fate = "caught"  # An uncaught exception has passed through the program's first frame.
        own = stacks.users_frame(frames)
        raised = Raised(
            speaker
            if traceback.local_rank is None
            else speaker._replace(local_rank=traceback.local_rank),
            error,
            fate,
            at,
            next((cited for frame, cited in reversed(traceback.frames) if frame == own), None),
            is_launchers=any(_LAUNCHER_FILES.search(file) for file, _, _ in frames[:8]),
            is_joining=any(function == "init_process_group" for _, _, function in frames),
        )
        if earlier := traceback.earlier:
            _join(earlier, raised, traceback.is_relayed)
            raised = earlier
        else:
            self._raised.append(raised)
        # Only torch's label shows that the next lines are still this process's own.
        is_cut_short = not said or said.endswith(":")
        stream.last = raised
        stream.message_lines = _MAX_MESSAGE_LINES if fate == "fatal" else 2 * is_cut_short
        # The last lines of the other open tracebacks may be spliced beyond recognition.
        if traceback.owner:
            traceback.owner.copies = max(traceback.owner.copies - 1, 1)
        else:
            raised.copies, traceback.owner = traceback.unclosed, raised
        traceback.unclosed -= 1
        traceback.earlier, traceback.lines = None, [f"{_HEADER}:"]
        stream.open = traceback if traceback.unclosed else None

    def _extend_message(self, stream: _Stream, text: str) -> bool:
        if not (stream.last and stream.message_lines):
            return False
        if text.startswith(_CHAINS) or _LOG_RECORD.search(text[:60]) or _SPAWNED.search(text):
            stream.message_lines = 0
            return False
        stream.message_lines -= 1
        stream.last.error.message += f"\n{text[:2000]}"
        return stream.last.fate == "fatal" and stream.last.speaker.rank is not None


def _exception_in(text: str, is_sure: bool) -> tuple[str, str] | None:
    """Its class and message. Unless `is_sure`, another process's line may stand in its place."""
    if not (match := _EXCEPTION.fullmatch(text)):
        return None
    module, name, said = match[1], match[2], match[3] or ""
    if repeated := _REPEATED.fullmatch(name):  # Processes that print at once splice their words.
        name = repeated[1]
        said = said.strip(": ")
    is_capitalized = name[0].isupper() and not name.isupper()
    is_likely = is_capitalized and (is_sure or said[:1].isalpha())
    if _USUAL_NAME.search(name) or (module and said and not name.islower()) or is_likely:
        return name, said
    return None


def _join(earlier: Raised, later: Raised, is_relayed: bool) -> None:
    """Make `earlier` the whole chain."""
    first, last = earlier.error, later.error
    if is_relayed:
        first.message = f"{first.message.strip()}\nOriginal {_HEADER}:\n{last.type}: {last.message}"
        first.location = last.location or first.location
    else:
        last.context = [*first.context, EarlierError(first.type, first.message, first.location)][:4]
        earlier.error = last
    earlier.error.traceback = f"{first.traceback}\n\n{last.traceback}"[-(2**15) :]
    earlier.place, earlier.frame = later.place, later.frame or earlier.frame
    earlier.is_launchers |= later.is_launchers
    earlier.is_joining |= later.is_joining
    if not is_relayed and earlier.fate in ("caught", "unsure"):
        earlier.fate = later.fate
