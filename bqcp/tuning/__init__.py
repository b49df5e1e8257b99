"""The workflow from a model to tuned sets with a guarantee. Start reading at `run_method` in `tune.py`.

settings.py, rows.py, fit_params.py             the arguments, checked before any fit
split.py, data.py, store.py                     the tuning rows, the fits on them, and what a run resumes from
folds.py, scores.py, posterior.py, in_time.py   a `Problem` each: what θ is, and what a trial measures
objective.py, slices.py                         the size and the risk of sets, overall and in slices
correction.py, reporting.py                     the guarantee, and what the report says of the search
"""
