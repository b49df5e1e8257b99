"""The former home of `PathRecord`."""

from bqcp.certifying.result import PathRecord as PathRecord
