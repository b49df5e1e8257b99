"""The labelling loop: buy labels in batches, and hold a guarantee whenever the user stops.

Start at `loop.py`. Its steps are `sampling.py`, `answers.py`, `control_variates.py` and `certificate.py`.
"""
