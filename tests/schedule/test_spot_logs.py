"""Test reading availability logs in the formats that SkyPilot and Bamboo publish."""

import pytest

from vbtrain.errors import InputError
from vbtrain.schedule.availability import convert, read_availability


def sizes(tmp_path, text, seconds_per_step):
    (tmp_path / "log").write_text(text)
    return convert(*read_availability(tmp_path / "log"), 4, seconds_per_step).sizes.tolist()


def test_skypilot(tmp_path):
    assert sizes(tmp_path, '{"metadata": {"gap_seconds": 300}, "data": [0, 5, 16, 8]}', 150) == [20, 20, 64, 64, 32, 32]


@pytest.mark.parametrize("header", ["", "time,event,node\n"])
def test_bamboo(tmp_path, header):
    log = header + "0,add,node1\n0,add,node2\n60000,remove,node1\n120000,add,node3\n120000,add,node1\n"
    assert sizes(tmp_path, log, 30) == [8, 8, 4, 4, 12, 12]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"data": [1, 2]}', "needs `metadata.gap_seconds`"),
        ('{"metadata": {"gap_seconds": 0}, "data": [1, 2]}', "positive number"),
        ('{"metadata": {"gap_seconds": 1}, "data": [1, -2]}', "item 2 of `data`: '-2' is negative"),
        ('{"metadata": {"gap_seconds": 1},\n"data": [1, 2', "line 2: not JSON"),
        ("0,add,a\n5,remove,b\n", "line 2: 'b' is not there"),
        ("9,add,a\n5,add,b\n", "line 2: the time is before"),
        ("0,add,a\n5,lose,a\n", "line 2: a row is like"),
        ("0,add,a\n0,add,b\n", "two rows of different times"),
    ],
)
def test_a_bad_log_is_refused_with_its_place(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        sizes(tmp_path, text, 1)
