"""A user's Pyro model and its posterior, run on new rows."""
