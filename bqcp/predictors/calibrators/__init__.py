"""The ways to calibrate. Each implements `Calibrator`, and is listed once, in `CALIBRATORS`."""

from bqcp.checks import check_option
from bqcp.conformal.targets import target_names
from bqcp.predictors.calibrators.bayes import CredibleCalibrator, FullBayesCalibrator
from bqcp.predictors.calibrators.bootstrap import BootstrapCalibrator
from bqcp.predictors.calibrators.cross import CrossCalibrator
from bqcp.predictors.calibrators.split import RiskCalibrator, SplitCalibrator
from bqcp.predictors.parts import Batch, Calibrator, Parts

_ALL: tuple[type[Calibrator], ...] = (
    SplitCalibrator,
    RiskCalibrator,
    CrossCalibrator,
    BootstrapCalibrator,
    FullBayesCalibrator,
    CredibleCalibrator,
)
CALIBRATORS = {calibrator.name: calibrator for calibrator in _ALL}


def choose_calibrator(method: str, parts: Parts, batch: Batch) -> type[Calibrator]:
    """The calibrator for the `method` of `conformalize`, once it is known to support all that is asked."""
    # Risk control is asked for by a loss, not by a method of its own.
    calibrator = CALIBRATORS[check_option("method", method, [name for name in CALIBRATORS if name != "risk"])]
    if calibrator is SplitCalibrator:
        calibrator = split_calibrator(parts.guarantee.loss)
    asked = {
        "by": batch.by,
        "weights": batch.weights,
        "assurance": parts.guarantee.assurance,
        "loss": parts.guarantee.loss,
        "clusters": batch.clusters,
    }
    for name, value in asked.items():
        if value is not None and name not in calibrator.supports:
            if calibrator is RiskCalibrator:
                raise ValueError(f"{name} cannot be combined with an assurance or a loss")
            raise ValueError(f"method={method!r} has no guarantee with {name}; use method='split'")
    if parts.task == "multilabel" and "multilabel" not in calibrator.supports:
        raise ValueError(f"method={method!r} takes one label a row; use method='split'")
    if target_names(batch.y, parts.task) is not None and "boxes" not in calibrator.supports:
        raise ValueError(f"method={method!r} takes one target a row; use method='split'")
    return calibrator


def split_calibrator(loss: object) -> type[SplitCalibrator]:
    """The calibrator that sets thresholds on held-out rows: for coverage, or for a loss if there is one."""
    return SplitCalibrator if loss is None else RiskCalibrator
