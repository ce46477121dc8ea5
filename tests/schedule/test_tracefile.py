import random

import pytest

from vbtrain.errors import InputError
from vbtrain.schedule import table
from vbtrain.schedule.availability import convert, read_availability
from vbtrain.schedule.tracefile import read_trace


@pytest.fixture
def file(tmp_path):
    def write(content):
        (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "t.csv"

    return write


@pytest.mark.parametrize(
    "content",
    [
        "batchsize\n128\n1024\n7\n",
        "step,batch_size\r\n0,128\r\n1, 1024\r\n0,7",
        "\ufeffBatch Size;note\n128;a, b\n1024;\n7;c\n",
        "128\n1024\n7\n",
        "0,128\n1,1024\n2,7\n",
        ",step,batchsize\n0,0,128.0\n1,1,1024.0\n2,2,7.0\n",
        "My trace, second try\n\nstep\tbatchsize\n\n0\t128\n\t\n1\t1 024\n# a remark\n2\t7\n",
        'sep=;\n"step";"batchsize"\n"0";"128,0"\n"1";"1024"\n"2";"7"\n',
        "batchsize\n128\n0\n1024\n7\n0\n",
        "batchsize\r128\r1.024e3\r7\r",
        "batchsize\n128\n1024\n7\n".encode("utf-16"),
    ],
)
def test_files_as_people_save_them(file, content):
    assert read_trace(file(content))[0].sizes.tolist() == [128, 1024, 7]


def test_one_row_and_a_pause(file):
    trace, warnings = read_trace(file("batchsize\n5\n0\n"))
    assert trace.sizes.tolist() == [5]
    assert "line 3" in warnings[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("batchsize\n8\n-4\n1.5\nmany\n", r"(?s)line 3: '-4' is negative.*line 4: .*whole.*line 5: .*not a number"),
        ("batchsize\n8\n1.024\n", "line 3: '1.024' is ambiguous"),
        ("batchsize\n8\n1,024\n", "line 3: 2 values where 1 fit"),
        ("1,024\n2,048\n", "cannot tell"),
        ("step,loss\n0,4\n", "cannot tell"),
        ("step,batchsize\n0,\n", "line 2: the value is missing"),
        ("step\n1\n2\n", "cannot tell"),
        ("batchsize\n8\n#DIV/0!\n", "line 3"),
        ("12x\n8\n", "line 1"),
        ("batchsize\n1e999\n", "limit"),
        ("batchsize\n", "no batch size"),
        (",Time,GPUs\n0,1652434464.4,56\n1,1652434527.4,0\n", "availability trace of 2 rows, 0 to 56 devices"),
        (b"PK\x03\x04\x14\0\0\0\x08", "not a text file"),
        ("batchsize\n" + "8\n" * 49_998 + "x\n", "line 50000"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_errors_name_the_line_and_the_cause(file, content, message):
    with pytest.raises(InputError, match=message):
        read_trace(file(content))


def test_too_many_rows_are_refused_unread(file, monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 10)
    with pytest.raises(InputError, match="at most 10 rows"):
        read_trace(file("bad\n" * 200))


@pytest.mark.parametrize(
    "times", [(100, 130, 160, 190), [f"2022-05-13T09:0{t}Z" for t in ("0:00", "0:30", "1:00", "1:30")]]
)
def test_availability_is_held_until_the_next_row(file, times):
    log = file("time,gpus\n" + "".join(f"{time},{count}\n" for time, count in zip(times, (2, 0, 5, 1), strict=True)))
    assert convert(*read_availability(log), 16, 20).sizes.tolist() == [32, 32, 80, 80, 16]


@pytest.mark.parametrize(
    ("row", "message"), [("01/02/2024,1", "not a time"), ("1,1", "Sort"), ("1652434464406,1", "milli")]
)
def test_bad_availability(file, row, message):
    with pytest.raises(InputError, match=f"line 3.*{message}"):
        read_availability(file(f"time,gpus\n50,1\n{row}\n"))


def test_a_spreadsheets_day_numbers_are_not_taken_for_seconds(file):
    with pytest.raises(InputError, match="ISO dates"):
        read_availability(file("time,gpus\n44694.375,4\n44694.3757,2\n"))


@pytest.mark.parametrize("seed", range(40))
def test_a_plain_file_reads_as_it_does_with_a_comment_that_forces_the_slow_way(tmp_path, seed):
    chance, path = random.Random(seed), tmp_path / "trace.csv"
    delimiter, newline = chance.choice(",;\t|"), chance.choice(["\n", "\r\n", "\r"])
    odd = ["0", "", "007", f"1{delimiter}024", str(2**31), str(2**70), f"5{newline}"]
    sizes = [chance.choice(odd) if chance.random() < 0.1 else chance.randint(1, 999) for _ in range(8)]
    lines = [f"step{delimiter}batchsize", *(f"{step}{delimiter}{size}" for step, size in enumerate(sizes))]

    def outcome(*more):
        path.write_bytes(newline.join([*lines, *more]).encode())
        try:
            trace, warnings = read_trace(path)
        except InputError as error:
            return str(error)
        return trace.sizes.tolist(), trace.lines.tolist(), warnings

    assert outcome() == outcome("# the end")
