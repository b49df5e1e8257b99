"""The settings of a labelling loop, and the record of the rows that it drew. Losses lie between 0 and 1."""

from dataclasses import dataclass, fields

import numpy as np

from bqcp.conformal.betting import BettingTest

_FIRST_CHECKPOINT = 40  # labels; fewer would show too few misses to learn from


@dataclass(frozen=True)
class LoopSettings:
    """What is to be certified, and with what. These are fixed before the first label."""

    limit: float  # the largest risk allowed
    error: float  # 1 - assurance
    pool_size: int
    budget: int | None = None  # the most labels, at most `pool_size`
    pool_only: bool = False  # certify the pool's own rows, and not new ones
    binary: bool = True  # the loss is a miss, so its variance at the limit is known
    has_proxy: bool = False

    @property
    def test(self) -> BettingTest:
        return BettingTest(self.limit, self.error, self.budget)


@dataclass(frozen=True, eq=False)
class RowDraws:
    """n rows in the order of drawing. For each, `offset + weight * loss` estimates the risk without bias."""

    row: np.ndarray  # (n,) positions in the pool
    seen: np.ndarray  # (n,) how many rows of the shuffled pool had been used up, with this draw
    offset: np.ndarray  # (n,) the control variate
    weight: np.ndarray  # (n,) the importance weight, which is 1 for a uniform draw
    max_estimate: np.ndarray  # (n,) a bound on the estimate, fixed before the draw
    variance_ratio: np.ndarray  # (n,) the estimate's expected variance, relative to that of a plain loss

    @classmethod
    def uniform(cls, rows: np.ndarray, seen: np.ndarray) -> "RowDraws":
        ones = np.ones(len(rows))
        return cls(rows, seen, np.zeros(len(rows)), ones, ones, ones)

    @classmethod
    def none(cls) -> "RowDraws":
        return cls.uniform(np.zeros(0, dtype=np.int64), np.zeros(0, dtype=np.int64))

    @property
    def rows_seen(self) -> int:
        """How many rows of the shuffled pool all these draws have used up."""
        return int(self.seen[-1]) if len(self) else 0

    def columns(self) -> list[np.ndarray]:
        return [getattr(self, field.name) for field in fields(self)]

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, part: slice) -> "RowDraws":
        return RowDraws(*(column[part] for column in self.columns()))

    def __add__(self, later: "RowDraws") -> "RowDraws":
        return RowDraws(*map(np.concatenate, zip(self.columns(), later.columns(), strict=True)))


def checkpoints(labels: int) -> list[int]:
    """The numbers of labels, up to this one, at which the loop refits what steers its draws and stakes."""
    counts, count = [], _FIRST_CHECKPOINT
    while count <= labels:
        counts.append(count)
        count += count // 2
    return counts


def shuffled_order(pool_size: int, seed: int | list[int]) -> np.ndarray:
    """Stored draws point into this order, and only RandomState's stream is fixed across NumPy versions."""
    return np.random.RandomState(np.random.PCG64(seed)).permutation(pool_size)
