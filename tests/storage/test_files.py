import errno
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from bqcp.storage.files import lock_folder, write_safely


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def replace(files):
    write_safely(files, is_ours=lambda path: True)


def test_a_file_is_replaced_and_no_draft_stays(tmp_path):
    replace({tmp_path / "a": b"old"})
    replace({tmp_path / "a": b"new"})
    assert contents(tmp_path) == {"a": b"new"}


def test_one_file_that_is_not_ours_stops_all_writing(tmp_path):
    replace({tmp_path / "empty": b"", tmp_path / "theirs": b"work"})
    with pytest.raises(FileExistsError, match="did not write") as caught:
        write_safely({tmp_path / name: b"x" for name in ("new", "empty", "theirs")}, is_ours=lambda _: False)
    assert caught.value.filename == str(tmp_path / "theirs")
    assert contents(tmp_path) == {"empty": b"", "theirs": b"work"}


def test_a_disk_that_fills_at_the_second_file_leaves_both_as_they_were(tmp_path, monkeypatch):
    replace({tmp_path / "a": b"old", tmp_path / "b": b"old"})
    calls = []

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space") as caught:
        replace({tmp_path / "a": b"new", tmp_path / "b": b"new"})
    assert caught.value.filename == str(tmp_path / "b")
    assert contents(tmp_path) == {"a": b"old", "b": b"old"}


def test_threads_take_turns_and_each_may_lock_twice(tmp_path):
    counter = tmp_path / "count"
    counter.write_text("0")

    def add_one(_):
        with lock_folder(tmp_path), lock_folder(tmp_path / ".." / tmp_path.name, wait_seconds=0):
            count = int(counter.read_text())
            time.sleep(0.005)
            counter.write_text(str(count + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(12)))
    assert counter.read_text() == "12"


def test_another_process_is_refused_until_the_holder_is_killed(tmp_path):
    script = (
        "import pathlib, sys; from bqcp.storage.files import lock_folder\n"
        "with lock_folder(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(TimeoutError, match="another bqcp"), lock_folder(tmp_path, wait_seconds=0):
            pass
        holder.kill()
        holder.wait()
    with lock_folder(tmp_path, wait_seconds=5):
        pass
