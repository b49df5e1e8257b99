"""The labelling loop: buy labels in batches, and hold a guarantee whenever the user stops.

Start at `loop.py`. It draws by `sampling.py`, scores by `pool.py` and certifies by `certificate.py`.
"""
