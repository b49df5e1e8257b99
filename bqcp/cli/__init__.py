from bqcp.cli.app import main

__all__ = ["main"]
