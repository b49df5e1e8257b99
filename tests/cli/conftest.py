import pytest
from click.testing import CliRunner

from bqcp.cli import main


@pytest.fixture(scope="session")
def run():
    """Run a command in this process and check its status. An uncaught exception fails the test."""

    def invoke(*arguments, status=0, **options):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
        assert result.exit_code == status, result.output
        return result

    return invoke


@pytest.fixture
def write(tmp_path):
    """Save text or bytes exactly as given, and return the path."""

    def save(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save
