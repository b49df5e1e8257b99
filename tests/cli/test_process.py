"""What only a real process shows: imports, pipes, locales and signals."""

import os
import signal
import subprocess
import sys

import pytest

import bqcp

BQCP = [sys.executable, "-m", "bqcp"]


@pytest.fixture(scope="module")
def saved(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    (folder / "t.csv").write_text("é,b,y\n" + "1,0,é\n0,1,b\n" * 10, "utf-8")
    run("calibrate", folder / "t.csv", "--target", "y", "--out", folder)
    return folder


def imports(*arguments, **options):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *BQCP[1:], *arguments],
        capture_output=True,
        check=True,
        **options,
    )
    return result.stdout.decode(), {
        line.split("|")[-1].strip() for line in result.stderr.decode().splitlines()
    }


@pytest.mark.parametrize("arguments", [["--help"], ["tune", "-h"]])
def test_help_loads_no_numerical_library(arguments):
    text, modules = imports(*arguments)
    assert "Usage: bqcp" in text and "click" in modules
    assert not modules & {"torch", "pandas", "numpy", "sklearn"}


def test_the_version_is_the_packages(run):
    assert run("--version").stdout == f"bqcp {bqcp.__version__}\n"


def test_predict_reads_a_pipe_and_writes_utf8_in_any_locale_without_torch(saved):
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    text, modules = imports("predict", saved, "-", input="b,é\n0,1\n".encode(), env=ascii_only)
    assert text.splitlines() == ["row,size,set", '0,1,"[""é""]"']
    assert "torch" not in modules


def test_a_closed_pipe_is_quiet(saved):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*BQCP, "predict", saved, saved / "t.csv"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
def test_ctrl_c_is_quiet(tmp_path):
    os.mkfifo(tmp_path / "slow.csv")
    process = subprocess.Popen(
        [*BQCP, "calibrate", tmp_path / "slow.csv", "--target", "y", "--out", tmp_path / "out"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    with (tmp_path / "slow.csv").open("w"):  # returns once the command is reading
        process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=60)[1], process.returncode) == (b"", 130)
