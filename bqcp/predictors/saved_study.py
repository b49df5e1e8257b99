"""The study of a loaded predictor. It is opened on first use, because opening it loads torch."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from bqcp.models.protocols import Bayesian

if TYPE_CHECKING:
    from bqcp.search.study import Study


@dataclass(frozen=True)
class SavedStudy:
    """The bytes of a study's file, and what the file does not hold.

    Attributes:
        origin: as in `StudyState`.
        model: the model whose posterior was the study's measure; None if θ was a fold.
    """

    contents: bytes
    origin: str | None
    model: Bayesian | None

    @cached_property
    def opened(self) -> "Study":
        """A copy in memory. Nothing that is done with it changes the folder."""
        from bqcp.search.reopen import read_study
        from bqcp.search.study import state_of

        study = read_study(self.contents, None if self.model is None else self.model.theta_measure())
        state_of(study).origin = self.origin
        return study
