OFF: set[str] = set()
