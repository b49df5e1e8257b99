"""Running means over several windows, of which the one that lately predicted best is used.

No one window suits errors that come in runs at one time and are independent at another. A run within a batch
is of no use to its sets. So if labels come in order, each mean is judged as it stood when the label's row was
issued, or earlier.
"""

from dataclasses import dataclass
from typing import Self

WINDOWS = (2, 6, 18, 50)  # A longer one gains under 1% on calm rows, and loses more under drift.
_MEMORY, _MEMORY_IN_BATCHES = 100, 10  # of the errors by which the means are compared
_POWER = 4  # of the errors. It is high because the largest errors decide the width of a set.
_MARGIN = 0.88  # Another window must have at most this share of the error of the stream's own.
_FIRST_ERROR = 0.5  # about that of 40 normal residuals, so that the first few labels cannot decide


@dataclass
class RunningMeans:
    """Each list has an entry for the stream's own window, and then one for each of `WINDOWS`."""

    values: list[float]
    errors: list[float]  # discounted sums
    judged: list[float]  # earlier values, from before the latest labels' rows were issued
    waiting: list[float]  # later ones, which take their place once rows issued after them get labels
    age: int = 0  # of `waiting`, in labels

    @classmethod
    def at(cls, level: float) -> Self:
        values = [level] * (1 + len(WINDOWS))
        return cls(values, [_FIRST_ERROR] * len(values), values, values)

    @property
    def best(self) -> float:
        least = min(self.errors)
        return self.values[self.errors.index(least) if least < _MARGIN * self.errors[0] else 0]

    def move_to(self, level: float) -> None:
        self.values = [level] * len(self.values)

    def judge(self, residual: float, largest: float, lag: int, batch: float) -> None:
        """Add each mean's error, up to `largest`. This is the `lag`-th label since its row was issued."""
        if lag <= self.age + 1:
            self.judged = self.values if lag == 1 else self.waiting
            self.waiting, self.age = self.values, 0
        self.age += 1
        kept = 1 - 1 / max(_MEMORY, _MEMORY_IN_BATCHES * batch)
        for at, value in enumerate(self.judged):
            error = abs(residual - value) / largest
            self.errors[at] = kept * self.errors[at] + (error**_POWER if error < 1 else 1.0)

    def add(self, residual: float, largest: float, window: float, batch: float, rows: float) -> None:
        """Move each mean, by an error of at most `largest`. Its window lies between `batch` and `rows`."""
        values = []
        for value, own in zip(self.values, (window, *WINDOWS), strict=True):
            length = own if own > batch else batch
            values.append(value + clip(residual - value, largest) / (length if length < rows else rows))
        self.values = values


def clip(value: float, limit: float) -> float:
    """The nearest number within ±limit. This runs for every label, and `min` and `max` take far longer."""
    return limit if value > limit else -limit if value < -limit else value
