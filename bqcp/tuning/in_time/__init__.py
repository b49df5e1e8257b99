"""`tune(time=...)`: the same four steps for rows in time order. Start reading at `steps.py`.

steps.py        from checked rows to a predictor
schedule.py     the order of the rows, and when each one's label comes
blocks.py       which rows calibrate, and the blocks of time that are θ
search.py       the knobs, and a trial: a fit on the past, and a stream replayed on one block
backtest.py     the sets, the misses and the interval score of a replayed stream
reporting.py    the report
"""
