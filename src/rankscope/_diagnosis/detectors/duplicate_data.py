"""Data-parallel ranks that train on the same batches."""

from collections.abc import Sequence

from rankscope._base.text import plural, rank_list
from rankscope._diagnosis.peers import ranks_of, row_of, split_by
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Finding, RankRow
from rankscope._model.parts.data import DataSample, DataSamples, DuplicateData

_MAX_ROWS = 8
Sampled = tuple[Rank, DataSample]


def detect(evidence: Evidence) -> list[Finding]:
    known = {finding.key: finding for finding in evidence.open("duplicate_data")}
    groups = split_by(evidence.having(DataSamples), lambda each: (each[0].role, each[1].group))
    for members in groups:
        role, part = members[0][0].role, members[0][1]
        if role in known or len(members) > part.group.size:
            continue
        sampled = ((rank, sample) for rank, each in members for sample in each.samples)
        steps = split_by(sampled, lambda each: each[1].step)
        for samples in sorted(steps, key=lambda samples: (-len(samples), samples[0][1].step)):
            is_complete = len(samples) == part.group.size
            if (is_complete or evidence.final) and (finding := _finding(samples, part)):
                known[role] = finding
                break
    return list(known.values())


def _finding(samples: Sequence[Sampled], part: DataSamples) -> Finding | None:
    """Equal inputs with unequal losses are no fault: each rank has used a part of them."""
    subsets = split_by(samples, lambda each: (each[1].inputs, each[1].losses))
    is_same_input = len(subsets[0]) > 1
    if len({sample.inputs for _, sample in samples}) == len(samples):
        # Each rank may have added noise of its own to the same batch.
        subsets = split_by(samples, lambda each: each[1].batches or each[0].rank)
    if not (alike := [subset for subset in subsets if len(subset) > 1]):
        return None
    rank, sample = alike[0][0]
    wasted = len(samples) - len(subsets)
    summary = f"{rank_list(ranks_of(alike[0]))} train on the same batches"
    if len(alike) > 1:
        others = rank_list(ranks_of(alike[1])) if len(alike) == 2 else f"{len(alike) - 1} more sets"
        summary += f", and so do {others}"
    at_least = "at least " * (len(samples) < part.group.size)
    summary += f", so {at_least}{wasted} of {plural(part.group.size, 'rank')} "
    summary += "adds no data" if wasted == 1 else "add no data"
    rows = [RankRow(*row_of(subset)) for subset in alike[:_MAX_ROWS]]
    return Finding(
        "duplicate_data",
        "warning",
        summary,
        _advice(part, is_partial=len(subsets) > 1),
        "code",
        certain=is_same_input and bool(sample.losses),
        details=DuplicateData(wasted / part.group.size, rows),
        key=rank.role,
        began_at=sample.began_at,
        step=rank.step_number(sample.step),
        role=rank.role,
        trial=rank.trial_of(sample.step),
    )


def _advice(part: DataSamples, is_partial: bool) -> str:
    if is_partial:
        return "Split or seed the data by the global rank: not by the local one, or with one seed."
    if part.is_iterable:
        return "An IterableDataset must split itself: have each rank yield only its own share."
    if "Distributed" in part.sampler:
        return f"Check the `rank` and `num_replicas` of the {part.sampler}, and the dataset itself."
    if part.sampler:
        return f"Give the loader a DistributedSampler in place of its {part.sampler}."
    return "Add the rank to the seed with which the batches are drawn, or give each rank a shard."
