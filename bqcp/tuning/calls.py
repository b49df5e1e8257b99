"""What a run of `tune` asked of the user's model, and what a new row will ask of it."""

from bqcp.search.study import state_of
from bqcp.tables.rows import Rows
from bqcp.tuning.data import TuningData
from bqcp.tuning.problem import Selection


def count_calls(rows: Rows, data: TuningData, selection: Selection) -> dict[str, float]:
    """The report's `cost`. A resumed run counts the work of the runs before it as well."""
    trials = sum(trial.state != "pending" for trial in selection.study.trials)
    model, each = selection.model, selection.model.fits
    if data.settings.candidates.fidelity:
        state = state_of(selection.study)
        spent = state.cost(record for record in state.store.records() if record.state != "pending")
        return {"fits": each * (len(data.fits) + trials), "full_fits": each * (len(data.fits) + spent)}
    if rows.outputs is None:
        return {"fits": each * (len(data.fits) + trials * bool(data.settings.candidates.model_space))}
    # A trial under the posterior runs the model once more on its rows, at one θ.
    in_trials = trials * len(selection.objective.sample.weights) * (data.settings.risk == "posterior")
    return model.cost([rows.outputs], in_trials)
