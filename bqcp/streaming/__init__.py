"""Sets for rows that arrive in time, with a bound on the long-run miss rate. Start reading at `track.py`."""
