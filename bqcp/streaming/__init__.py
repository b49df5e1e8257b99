"""Sets for rows that arrive in time, with a bound on the long-run miss rate. Start reading at `track.py`.

stream.py        the public `Stream`, which checks its input
state.py         issuing sets and judging labels, on the tracks and the waiting rows of a store
setup.py         what a stream starts from: a score, knobs and calibration scores
track.py         one group's count of misses, and the rule from which the promise follows
thresholds.py    the thresholds that follow recent scores; they make sets small and promise nothing
alarm.py         the conformal test martingale
scoring.py       sets from thresholds, and what is kept of a row so that its label can be judged later
store.py         the state in memory, or in SQLite
history.py, status.py    what happened so far, as a plot and as figures
replay.py        the same tracks on rows whose labels are known, for tuning
"""
