from bqcp.cli.saved import read_rows  # noqa: F401  # TRANSITIONAL
from bqcp.tables.layout import REGRESSION_OUTPUTS, Layout  # noqa: F401  # TRANSITIONAL
