"""The workflow from a model to tuned sets with a guarantee. Start reading at `steps.py`.

tune.py              the public function, which checks its input and builds the `Settings`
steps.py             the four steps in one function, and the choice of what to search
settings.py          the options of one call; `task.py` and `candidates.py` read the model and the space
rows.py, split.py    all that has a value for each row, and which rows calibrate or form each fold
cross_validation.py, fit_params.py    the user's own folds, and the arguments for the model's `fit`
fidelity.py          the knob that makes a trial cheap; `search/fidelity.py` chooses its level
data.py, fits.py     the tuning rows, which are all that a search sees, and the fits on them
problem.py           what a search is given and what it returns
model_search.py, score_search.py, posterior_search.py    one kind of search each
objective.py         the size and the risk of sets on some rows
slices.py, slice_finding.py, slice_floor.py    the user's slices, those found, and the constraint on them
execution.py         the budget, the clock, the workers and the progress display
store.py, identity.py    what is stored, and which calls may resume from it
correction.py        split conformal calibration
in_time/             the same steps for rows in time order, with blocks of time as θ
reporting.py, breakdown.py, promise.py, notes.py, plot_data.py    the report's figures, words and plots
"""
