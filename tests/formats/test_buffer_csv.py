import numpy as np
import pytest

from holdall.base.errors import InputError
from holdall.io.buffer_csv import format_buffers, read_buffers

HEADER = b"id,lower,upper,size\n"


@pytest.fixture
def read(tmp_path):
    def read_content(content):
        path = tmp_path / "buffers.csv"
        path.write_bytes(content)
        return read_buffers(path)

    return read_content


def rows_of(table):
    return list(zip(table.ids, table.lower.tolist(), table.upper.tolist(), table.sizes.tolist(), strict=True))


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(HEADER + b"a,0,3,4096\n007,-1,2,0", id="plain"),
        pytest.param(b"\xef\xbb\xbfid,lower,upper,size\r\na,0,3,4096\r\n007,-1,2,0\r\n", id="windows"),
        pytest.param(b"id,lower,upper,size\ra,0,3,4096\r007,-1,2,0\r", id="carriage returns"),
        pytest.param(b"sep=;\nid;lower;upper;size\na;0;3;4096,00\n007;-1;2;0\n", id="semicolons"),
        pytest.param(b"id\tlower\tupper\tsize\na\t0\t3\t4096.0\n007\t-1\t2\t0\n", id="tabs"),
        pytest.param(b'ID, Lower, Upper, Size \n"a", "0", 3, 4096\n\n007, -1, 2, 0,\n', id="typed"),
        pytest.param(b"My trace,,,\n,,,\n" + HEADER + b"a,0,3,4096\n007,-1,2,0\n,,,\n", id="title"),
        pytest.param(b"size,offset,upper,lower,id\n4096,64,3,0,a\n0,,2,-1,007\n", id="other columns"),
    ],
)
def test_ways_of_saving_one_table_read_alike(read, content):
    assert rows_of(read(content)) == [("a", 0, 3, 4096), ("007", -1, 2, 0)]


def test_a_header_alone_is_an_empty_table(read):
    table = read(HEADER)
    assert rows_of(table) == []
    assert table.sizes.dtype == np.int64


def test_formatted_tables_read_back(read):
    table = read(HEADER + '"x, ""é""",0,3,9007199254740993\n'.encode())
    text = format_buffers(table, np.array([64]))
    assert text == 'id,lower,upper,size,offset\n"x, ""é""",0,3,9007199254740993,64\n'
    assert rows_of(read(text.encode())) == rows_of(table)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "line 1: '' is not the header"),
        (b"id,start,end,size\na,0,1,8\n", "line 1: 'id,start,end,size' is not the header"),
        (b"id,lower,upper,size,size\n", "line 1: two columns are called 'size'"),
        (HEADER + b"\na,0,1\n", "line 3: size is ''"),
        (HEADER + b"a,0,1,1,024\n", "line 2: '024' lies beyond"),
        (HEADER + b"a,0,1,1.000\n", "line 2: size is '1.000'"),
        (HEADER + b"a,0,1,1.2E+11\n", "line 2: size is '1.2E+11'"),
        (HEADER + b"a,0.5,1,8\n", "line 2: lower is '0.5'"),
        (HEADER + b"a,2,1,8\n", "line 2: upper 1 is before lower 2"),
        (HEADER + b"a,0,1,-8\n", "line 2: size -8 is negative"),
        (HEADER + b"a,0,%d,8\n" % 2**63, f"line 2: upper {2**63} does not fit"),
        (HEADER + b"a,0,1,%d\n" % 2**62 * 2, f"line 3: size {2**62} takes the total past"),
        (HEADER + b"a,0,1,8\nb,1,2,8\nTotal,1,3,16\n", "line 4: 'Total' is the sum"),
        (HEADER + b"caf\xe9,0,1,8\n", "line 2: byte 0xe9 is not UTF-8"),
        pytest.param(HEADER + b'"a,0,1,8\n' + b"b,0,1,8\n" * 20_000, "line 2: field larger", id="open quote"),
        (b"id,lower,upper,size,alignment\na,0,1,8,64\n", "line 2: alignment '64' is not supported"),
    ],
)
def test_bad_input_is_named_in_one_line(read, content, expected):
    with pytest.raises(InputError) as raised:
        read(content)
    assert f"buffers.csv, {expected}" in str(raised.value)
    assert "\n" not in str(raised.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv: No such file"):
        read_buffers(tmp_path / "absent.csv")
