"""What a run of `tune` asked of the user's model, and what a new row will ask of it."""

import numpy as np

from bqcp.conformal.outputs import Outputs
from bqcp.models.adapt import adapt
from bqcp.models.per_target import PerTargetModel
from bqcp.models.protocols import UserModel
from bqcp.search.study import state_of
from bqcp.tuning.data import TuningData
from bqcp.tuning.problem import Selection
from bqcp.tuning.rows import LabelledRows


def count_calls(rows: LabelledRows, data: TuningData, selection: Selection) -> dict[str, float]:
    """The report's `cost`. A resumed run counts the work of the runs before it as well."""
    trials = sum(trial.state != "pending" for trial in selection.study.trials)
    model, each = adapt(selection.model), fits_in(selection.model)
    if data.settings.candidates.fidelity:
        state = state_of(selection.study)
        spent = state.cost(record for record in state.store.records() if record.state != "pending")
        return {"fits": each * (len(data.fits) + trials), "full_fits": each * (len(data.fits) + spent)}
    if rows.outputs is None:
        return {"fits": each * (len(data.fits) + trials * bool(data.settings.candidates.model_space))}
    if model.is_precomputed:
        return {}
    if rows.outputs.solves is not None:
        return count_solves(rows.outputs)
    # A trial under the posterior runs the model once more on its rows, at one θ.
    in_trials = trials * len(selection.objective.sample.weights) * (data.settings.risk == "posterior")
    if model.draws_per_row is None:
        return {"predictions": len(rows) + in_trials}
    return {"solves": len(rows) * model.draws_per_row + in_trials, "solves_per_row": model.draws_per_row}


def fits_in(model: UserModel) -> int:
    """The calls of `fit` behind a fitted model: one for each of a pair, and for each target's clone."""
    if isinstance(model, PerTargetModel):
        return sum(map(fits_in, model.models))
    return sum(map(fits_in, model)) if isinstance(model, tuple) else int(not adapt(model).is_frozen)


def count_solves(*parts: Outputs) -> dict[str, float]:
    """The `cost` of the outputs of an emulated model."""
    solves = type(parts[0].solves).concatenate([part.solves for part in parts])
    return {
        "solves": int(solves.counts.sum()),
        "solves_per_row": float(solves.counts.mean()),
        "draws": len(solves.model.draws),
        "emulator_error": float(np.mean(solves.errors)),
        "plain_share": float(solves.is_plain.mean()),
    }
