"""The four steps for rows in time order. The last of them goes on for as long as the stream does."""

from collections.abc import Callable
from dataclasses import asdict, replace

import numpy as np

from bqcp.conformal.calibration import calibrate
from bqcp.conformal.targets import encode_targets
from bqcp.predictors.assembly import Predictor, assemble
from bqcp.predictors.base import KNOBS_NOTE
from bqcp.predictors.parts import Parts
from bqcp.predictors.split import with_thresholds
from bqcp.quadrature.measures import Indices
from bqcp.search.recommendation import recommend
from bqcp.search.space import Dimension
from bqcp.search.study import state_of
from bqcp.tables.rows import Rows
from bqcp.tuning.cross_validation import Fold
from bqcp.tuning.data import TuningData, outputs_for
from bqcp.tuning.execution import Execution
from bqcp.tuning.fits import fit_final
from bqcp.tuning.in_time.blocks import split_in_time
from bqcp.tuning.in_time.reporting import report_in_time
from bqcp.tuning.in_time.search import TimeSearch, score_in_time, typical_batch
from bqcp.tuning.problem import SearchProblem
from bqcp.tuning.settings import Settings
from bqcp.tuning.split import CALIBRATION
from bqcp.tuning.store import open_store


def tune_in_time(
    settings: Settings, rows: Rows, stream_space: dict[str, Dimension], hash_rows: Callable[[], str]
) -> Predictor:
    """Search on the earlier rows, and start the stream from the latest."""
    _check_options(settings)
    tuning, latest, blocks = split_in_time(settings, rows)
    folds = [Fold(np.arange(block.replayed[0]), block.replayed) for block in blocks]
    candidates = replace(settings.candidates, score=score_in_time(settings, rows))
    settings, execution = replace(settings, candidates=candidates, cv=folds), Execution(settings)
    data = TuningData(settings, rows.take(tuning), folds, len(latest))
    assigned = np.repeat(np.array([0, CALIBRATION], dtype=np.int8), [len(tuning), len(latest)])

    with open_store(settings, rows.take(np.concatenate([tuning, latest])), assigned) as store:
        has_model_knobs = bool(candidates.model_space)
        search = TimeSearch(
            data, blocks, stream_space, typical_batch(data), None if has_model_knobs else store
        )
        problem = SearchProblem(
            title="Searching",
            space=search.space,
            measure=Indices(len(blocks)),
            evaluate=search.evaluate,
            start=search.starts(),
            budget=settings.budget,
            max_risk=search.max_risk(),
            constraint=settings.constraint,
            is_cheap=not has_model_knobs,
        )
        # 1 to 3. A GP over (block, params) is integrated over the blocks, and picks each trial.
        study = problem.open_study(store.path, settings.seed)
        execution.search(problem, study, settings.callback)
        best = recommend(state_of(study).surrogate())
        params = best.params
        model, _ = fit_final(data, candidates.model_params(params), execution, store)
    score = search.score(params, data.outputs_at(model, blocks[-1].replayed).outputs)

    # 4. The latest rows give the scores that a stream starts from. Each label then corrects it further.
    calibration_rows = rows.take(latest)
    outputs = outputs_for(settings, model, calibration_rows, score.name, settings.task.classes(rows))
    y = encode_targets(calibration_rows.y, outputs)
    calibration = calibrate(
        score,
        outputs,
        y,
        settings.guarantee,
        groups=calibration_rows.groups,
        per_class=settings.per_class,
        warn=False,
    )
    model = replace(model, fitted_on=hash_rows() if model.fits else None)
    parts = Parts(candidates.build(params), model, settings.guarantee, score)
    parts = with_thresholds(parts, score, calibration, calibration_rows.X, outputs)
    report = report_in_time(
        search, study, best, model, score, calibration, replace(calibration_rows, outputs=outputs)
    )
    return assemble(parts, {KNOBS_NOTE: asdict(search.knobs(params))}, report, study)


def _check_options(settings: Settings) -> None:
    """Refuse what this search cannot do. What a stream cannot do, the table of corrections has refused."""
    unsupported = {
        "risk='posterior'": settings.risk == "posterior",
        "a fidelity": bool(settings.candidates.fidelity),
        "a study in start": bool(settings.earlier),
        "several real targets": settings.task.is_real and not settings.task.is_single,
    }
    for name, is_given in unsupported.items():
        if is_given:
            raise ValueError(f"time cannot be combined with {name}")
    if not isinstance(settings.cv, int):
        raise ValueError("with time, the splits follow time, so cv can only be the number of blocks")
