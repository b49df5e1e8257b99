"""The method's four steps: surrogate, quadrature, search and correction."""

from bqcp.tables.rows import Rows
from bqcp.tuning.correction import Corrected, correct
from bqcp.tuning.data import TuningData
from bqcp.tuning.execution import Execution
from bqcp.tuning.model_search import model_problem
from bqcp.tuning.posterior_search import posterior_problem
from bqcp.tuning.problem import Selection, TuningProblem
from bqcp.tuning.score_search import score_problem
from bqcp.tuning.settings import Settings
from bqcp.tuning.split import split_rows
from bqcp.tuning.store import TuningStore


def run_steps(settings: Settings, rows: Rows, store: TuningStore) -> tuple[TuningData, Selection, Corrected]:
    """Search on some of the rows, and calibrate on the others."""
    # The calibration rows are set aside first. Nothing that steps 1 to 3 are given refers to them.
    data, calibration_rows = split_rows(settings, rows, store.assigned, store.folds)
    execution = Execution(settings)
    problem = pose_problem(data, execution, store)

    # 1. Surrogate: the study models the size, and any risk, as a GP over (θ, params).
    # 2. Quadrature: it integrates that GP over `problem.measure`, which leaves a GP over the params.
    study = problem.open_study(store.path, settings.seed)
    # 3. Search: an acquisition on the integrated GP picks each trial, whose result updates steps 1 and 2.
    execution.search(problem, study, settings.callback)
    selection = problem.select(study)

    # 4. Correction: the model and the score are now frozen, and split conformal sets the threshold.
    return data, selection, correct(selection, calibration_rows, settings.task.classes(rows))


def pose_problem(data: TuningData, execution: Execution, store: TuningStore) -> TuningProblem:
    """Decide what θ is and which params are searched."""
    if data.settings.candidates.model_space:
        # θ is a fold. Each evaluation solves for its own threshold, so there is no constraint.
        return model_problem(data, execution, store)
    if data.settings.risk == "posterior":
        # θ follows the model's posterior. The threshold is searched, under a constraint on the risk.
        return posterior_problem(data, execution, store)
    # Only the score has knobs. An evaluation uses all held-out rows, so there is no θ to integrate over.
    return score_problem(data, execution, store)
