"""Which of a job's series are losses, and which of those is the training loss."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from rankscope._base import names
from rankscope._base.records import Attributes

# The user's own loss comes first. The one seen in `backward` may be scaled, for gradient
# accumulation or for float16.
NAMES = ("loss", "train/loss", "train_loss", "train.loss", "trainer.loss", names.LOSS)
_TRAINING = re.compile(r"(?<![a-z])(train(ing)?|fit)(?![a-z])", re.IGNORECASE)
_HELD_OUT = re.compile(
    r"(?<![a-z])(val(id(ation|ate)?)?|eval(uation|uate)?|test(ing)?|dev|h[eo]ld.?out)(?![a-z])",
    re.IGNORECASE,
)


class LossSeries(NamedTuple):
    name: str
    attributes: tuple[tuple[str, str], ...]

    @staticmethod
    def of(name: str, attributes: Attributes) -> "LossSeries":
        return LossSeries(name, tuple((key, str(value)) for key, value in attributes.items()))

    def _says(self, words: re.Pattern[str], opposite: re.Pattern[str]) -> bool:
        """Match attributes such as `split=val`, `is_val=True` or `training=False`."""
        flags = {"True": words, "False": opposite}
        return any(
            flags[value].search(key) if value in flags else words.search(value)
            for key, value in self.attributes
        )

    @property
    def is_training(self) -> bool:
        return self._says(_TRAINING, _HELD_OUT)

    @property
    def is_held_out(self) -> bool:
        return self._says(_HELD_OUT, _TRAINING) and not self.is_training


def of_training(series: Iterable[LossSeries]) -> LossSeries | None:
    """Pick the training loss.

    A name with several equally good series, such as one for each task, loses to a name with one.
    """
    found = [each for each in dict.fromkeys(series) if each.name in NAMES and not each.is_held_out]

    def fit(each: LossSeries) -> tuple[int, bool, int]:
        return NAMES.index(each.name), not each.is_training, len(each.attributes)

    best = {name: min(fit(s) for s in found if s.name == name) for name in {s.name for s in found}}
    found = [each for each in found if fit(each) == best[each.name]]
    rivals = Counter(each.name for each in found)
    return min(reversed(found), key=lambda each: (rivals[each.name] > 1, fit(each)), default=None)
