import errno
import pickle
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from bqcp.storage.journal import Format, Journal

SCHEMA = (
    "CREATE TABLE counts (value INTEGER, note TEXT DEFAULT 'a;b'); INSERT INTO counts (value) VALUES (0);"
)


def database(path, version=1, **identity):
    return Journal(path, Format("counts", version, SCHEMA), {"space": {"low": 1}, **identity})


def count(db):
    with db.transaction() as connection:
        return connection.execute("SELECT value FROM counts").fetchone()[0]


def add_one(db):
    with db.transaction() as connection:
        connection.execute("UPDATE counts SET value = ?", [count(db) + 1])


@pytest.fixture(params=["memory", "file"])
def db(request, tmp_path):
    return database(None if request.param == "memory" else tmp_path / "new" / "a b?#%.sqlite")


def test_an_interrupted_transaction_stores_nothing(db):
    with pytest.raises(KeyboardInterrupt), db.transaction():
        add_one(db)
        raise KeyboardInterrupt
    assert count(db) == 0


def test_no_update_is_lost_between_writers(db):
    writers = [db] * 20 + [database(db.path) if db.path else db for _ in range(20)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, writers))
    assert count(db) == 40


def test_a_pickle_and_a_snapshot_hold_what_was_stored(db, tmp_path):
    add_one(db)
    (tmp_path / "copy").write_bytes(db.snapshot())
    assert count(pickle.loads(pickle.dumps(db))) == count(database(tmp_path / "copy")) == 1


def test_a_full_disk_is_an_os_error_and_keeps_earlier_rows(db):
    add_one(db)
    with pytest.raises(OSError) as caught, db.transaction() as connection:
        connection.execute("PRAGMA max_page_count = 8")
        connection.execute("UPDATE counts SET value = 5, note = zeroblob(1000000)")
    assert caught.value.errno == errno.ENOSPC
    assert count(db) == 1


def test_one_file_holds_several_kinds(tmp_path):
    add_one(database(tmp_path / "db"))
    Journal(tmp_path / "db", Format("other", 7, "CREATE TABLE other (x)"), {"seed": 3})
    assert count(database(tmp_path / "db")) == 1


@pytest.mark.parametrize(
    "written, message",
    [({"version": 2}, "version 2.*upgrade"), ({"space": {"low": 5}}, "space.low was 5 and is now 1")],
)
def test_another_job_or_a_newer_version_is_refused_and_left_alone(tmp_path, written, message):
    before = database(tmp_path / "db", **written).path.read_bytes()
    with pytest.raises(ValueError, match=message):
        database(tmp_path / "db")
    assert (tmp_path / "db").read_bytes() == before


@pytest.mark.parametrize(
    "damage", [lambda data: b"a,b\n1,2\n", lambda data: data[:5000], lambda data: data[:-4096] + b"x" * 4096]
)
def test_a_damaged_file_is_refused_and_left_alone(tmp_path, damage):
    path = database(tmp_path / "db").path
    path.write_bytes(before := damage(path.read_bytes()))
    with pytest.raises(ValueError, match="damaged"):
        database(path)
    assert path.read_bytes() == before


def test_another_programs_database_and_a_folder_are_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as connection:
        connection.execute("CREATE TABLE customers (name)")
    with pytest.raises(ValueError, match="did not write"):
        database(tmp_path / "db")
    with pytest.raises(ValueError, match="is a folder"):
        database(tmp_path)


def test_a_file_that_needs_a_newer_sqlite_names_both_versions(db, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 35, 5))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.35.5")
    with pytest.raises(ValueError, match=r"needs SQLite 3\.37.*has 3\.35\.5"), db.transaction():
        raise sqlite3.DatabaseError('malformed database schema (label_draws) - near "STRICT": syntax error')
