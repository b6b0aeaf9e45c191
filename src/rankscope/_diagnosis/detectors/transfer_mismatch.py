"""A rank sent more than its peer's buffer holds, and gloo aborted the receiver."""

import re

from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Failure, Finding
from rankscope._model.parts.collectives import TransferTensor, TransferTensors

_SIZES = re.compile(r"op\.preamble\.length <= op\.nbytes\. (\d+) vs (\d+)")


def _tensors(rank: Rank, kind: str, size: int) -> list[TransferTensor]:
    known = part.tensors if (part := rank.part(TransferTensors)) else []
    return [each for each in reversed(known) if (each.kind, each.bytes) == (kind, size)]


def _say(tensor: TransferTensor) -> str:
    return f"{list(tensor.shape)} {tensor.dtype} ({tensor.bytes:,} bytes)"


def detect(evidence: Evidence) -> list[Finding]:
    pairs = (
        (sender, sent, receiver, buffer)
        for receiver in evidence.ended("failed")
        if receiver.exit and (sizes := _SIZES.search(receiver.exit.message))
        for buffer in _tensors(receiver, "recv", int(sizes[2]))
        for sender in evidence.pick([buffer.peer])
        for sent in _tensors(sender, "send", int(sizes[1]))
        if sent.peer == receiver.rank
    )
    for sender, sent, receiver, buffer in pairs:
        summary = (
            f"unequal tensors in a send and its receive: {sender.name} sent {_say(sent)}, and "
            f"{receiver.name} received into {_say(buffer)}"
        )
        advice = "Give both ends the same shape and type, or send those first."
        ranks, details = [sender.rank, receiver.rank], Failure("collective_mismatch", summary)
        return [
            Finding("collective_mismatch", "error", summary, advice, "code", ranks, False, details)
        ]
    return []
