"""The terms of a labelling job, and the record of the rows that it drew. Losses lie between 0 and 1."""

from dataclasses import dataclass, fields

import numpy as np


@dataclass(frozen=True)
class Terms:
    """What is to be certified. Fixed before the first label."""

    limit: float  # the largest risk allowed
    error: float  # 1 - assurance
    pool: int  # rows
    budget: int | None = None  # labels, at most `pool`
    pool_only: bool = False
    binary: bool = True  # the loss is a miss, so its variance at the limit is known


@dataclass(frozen=True, eq=False)
class Draws:
    """n rows in the order of drawing. `offset + weight * loss` estimates the risk without bias."""

    row: np.ndarray  # (n,) positions in the pool
    seen: np.ndarray  # (n,) how much of the shuffled pool had been looked at, with this draw
    offset: np.ndarray  # (n,) the control variate
    weight: np.ndarray  # (n,) 1 for a uniform draw
    ceiling: np.ndarray  # (n,) the largest estimate that any row could have given
    saving: np.ndarray  # (n,) the estimate's expected variance, relative to a uniform draw's

    @classmethod
    def uniform(cls, rows: np.ndarray, seen: np.ndarray) -> "Draws":
        ones = np.ones(len(rows))
        return cls(rows, seen, np.zeros(len(rows)), ones, ones, ones)

    @classmethod
    def none(cls) -> "Draws":
        return cls.uniform(np.zeros(0, dtype=np.int64), np.zeros(0, dtype=np.int64))

    def columns(self) -> list[np.ndarray]:
        return [getattr(self, field.name) for field in fields(self)]

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, part: slice) -> "Draws":
        return Draws(*(column[part] for column in self.columns()))

    def __add__(self, later: "Draws") -> "Draws":
        return Draws(*map(np.concatenate, zip(self.columns(), later.columns(), strict=True)))


def checkpoints(labels: int) -> list[int]:
    """The counts, up to this one, at which what steers the draws and the stakes is learned afresh."""
    counts, count = [], 40
    while count <= labels:
        counts.append(count)
        count += count // 2
    return counts
