import io
import json
import zipfile

import numpy as np
import pytest

from bqcp.storage.state import pack, unpack


def archive_of(members, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def test_values_and_array_types_survive():
    arrays = [np.float32([[1, 2]]).T, np.array(["é", "007"]), np.array(True), np.empty((0, 3), np.int8)]
    plain = {"x": [None, True, 2**70, 0.1, -np.inf, "a\n"], "$array": 1, 3: b"\0", ("a", 1): {}}
    restored = unpack(pack({"arrays": arrays, "plain": plain, "nan": np.float32("nan")}))
    assert restored["plain"] == plain
    assert np.isnan(restored["nan"])
    for found, expected in zip(restored["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
        assert found.flags.writeable


def test_numpy_and_a_strict_json_parser_read_the_archive():
    archive = np.load(io.BytesIO(pack({"a": np.arange(3), "b": np.inf})))
    header = json.loads(archive["state.json"], parse_constant=pytest.fail)
    assert header == {"version": 1, "state": {"a": {"$array": 0}, "b": {"$float": "inf"}}}
    assert archive["0"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("value", [object(), np.array([None]), len])
def test_objects_are_refused(value):
    with pytest.raises(TypeError, match="cannot store"):
        pack({"value": value})


def test_no_cut_or_flipped_byte_gives_another_state():
    data = pack({"threshold": 1.25, "rows": np.arange(4.0)})
    for position in range(len(data)):
        flipped = data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]
        for damaged in (flipped, data[:position]):
            try:
                state = unpack(damaged)
            except ValueError as error:
                assert "damaged" in str(error)
            else:
                assert pack(state) == data


def test_an_array_of_pickled_objects_is_not_read():
    member = io.BytesIO()
    np.save(member, np.array([{}], dtype=object))
    header = json.dumps({"version": 1, "state": {"$array": 0}})
    with pytest.raises(ValueError, match="damaged"):
        unpack(archive_of({"state.json": header, "0.npy": member.getvalue()}))


def test_a_newer_archive_asks_for_an_upgrade():
    with pytest.raises(ValueError, match="version 2.*upgrade"):
        unpack(archive_of({"state.json": json.dumps({"version": 2})}))
