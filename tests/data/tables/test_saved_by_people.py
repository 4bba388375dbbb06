"""Tables as people save them give the samples of a clean one, or a message with the cause."""

import bz2
import gzip
import lzma
import string

import pytest

from framework import UsageError
from tests.data.tables.samples import assert_same, plain

CLEAN = 'x,text,y\n1.5,"a, b",0\n-2.0,c,1\n'
ROWS = [{"x": 1.5, "text": "a, b", "y": 0}, {"x": -2.0, "text": "c", "y": 1}]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n  \n") + ",,\n",
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("0\n", "0,\n"),
        CLEAN.replace("y\n", "y,\n"),
        "x;text;y\n1.5;a, b;0\n-2;c;1",
        "x\ttext\ty\n1.5\ta, b\t0\n-2\tc\t1",
        "sep=:\nx:text:y\n15e-1:a, b:0\n-2:c:+1",
        'x, text, y\n1.5, "a, b", 0\n-2, c, 1',
        'x ,text , y\n 1.5 ,"a, b", 0\n-2,c,1 ',
        '"x","text","y"\n"1.5","a, b","0"\n"-2","c","1"',
    ],
)
def test_the_same_table_written_otherwise(table, content):
    assert_same(table("a.csv", content), ROWS)


def test_compressed_files(table):
    import pyarrow

    packers = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
    for suffix, pack in (packers | {"zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True)}).items():
        assert_same(table(f"a.csv.{suffix}", packed := pack(CLEAN.encode())), ROWS)
        with pytest.raises(UsageError, match=r"does not read as CSV.*complete"):
            table(f"a.csv.{suffix}", packed[:-12])


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "Sales\n\n" + CLEAN, "Line 3 .* line 1, 'Sales', names 1 column.* title"),
        ("a.csv", "Sales,,\n,,\n" + CLEAN, "Line 1 .* looks like a title"),
        ("a.csv", "```csv\n" + CLEAN, "code fence"),
        ("a.csv", "5.1,3.5,0\n4.9,3.0,1\n", 'Line 1 .* holds numbers.*"columns"'),
        ("a.csv", "weight, kg;y\n1,5;0\n2,5;1\n", "commas or by semicolons"),
        ("a.csv", CLEAN + CLEAN, "Line 4 .* repeats the names"),
        ("a.csv", CLEAN + '\ufeff"y","x","text"\n', "Line 4 .* repeats the names"),
        ("a.csv", 'x,y\n"two\nlines",1\n2\n', "Line 4 .* has 1 cell, but"),
        ("a.csv", 'x,y\n1,2\n"opens,3\n4,5\n', "Line 3 .* never closed"),
        ("a.csv", 'x,y\n"opens,1\ndull,0\na 12" disc,1\n', 'Line 2 .* on line 4.*"quoted": False'),
        ("a.csv", 'x,y\n"opens,1\ndull,0\ncloses",1\n', 'Line 2 .* "quoted": True'),
        ("a.tsv", 'x\ty\n"opens\t1\ncloses"\t1\n', 'Line 2 .* "quoted": True'),
        ("a.tsv", 'x\ty\na "b"\t1\n"opens\t1\ndull\t0\nshort\ncloses"\t1\n', "Line 5 .* has 1 cell"),
        ("a.tsv", '"x"\t"y"\n"a"\t1\n"b\t2\n', "Line 3 .* never closed"),
        ("a.csv", CLEAN.encode("utf-16"), "Line 1 .* is not UTF-8"),
        ("a.jsonl", b'{"x": 1}\n{"x": "\xfc"}\n', "Line 2 .* is not UTF-8"),
        ("a.json", '[{"x": 1},\n{"x": 2}', "Line 2 .* closing bracket"),
        ("a.json", '[{"x": 1}]\n[{"x": 2}]', "Line 2 .* more follows the array"),
        ("a.csv", "x,y\n", "has no rows"),
        ("a.jsonl", "", "has no rows"),
        ("a.parquet", CLEAN, "does not read as Parquet"),
        ("a.arrow", CLEAN, "does not read as Arrow"),
    ],
)
def test_a_file_that_would_lose_or_shift_rows(table, name, content, words):
    with pytest.raises(UsageError, match=words):
        table(name, content)


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.tsv", 'x\ty\n"a\t1\nb"\t0\n', {"quoted": False}, ['"a', 'b"']),
        ("a.tsv", 'x\ty\n"a\t1\nb"\t0\n', {"quoted": True}, ["a\t1\nb"]),
        ("a.tsv", 'x\ty\n"a\nb"\t1\n12" disc\t0\n', {}, ["a\nb", '12" disc']),  # as a spreadsheet's clipboard has it
        ("a.tsv", 'x\ty\n"Hi"\t1\nsaid "no"\t0\n', {}, ['"Hi"', 'said "no"']),
        ("a.csv", 'x,y\n"Hello, you\nbye",1\n', {}, ["Hello, you\nbye"]),
        (
            "a.tsv",
            'gj04\t1\t\t"Go," I said.\ngj04\t0\t*\tWent go.',
            {"columns": [*"abcx"]},
            ['"Go," I said.', "Went go."],
        ),
        ("a.csv", 'q,x\n"version","1.10"\n"other","2"\n', {}, ["1.10", "2"]),
        ("a.csv", '"q","x"\n1,"12"\n2,"TRUE"\n', {}, ["12", "TRUE"]),
        ("a.csv", "x\n02134\n10001\n", {}, ["02134", "10001"]),
        ("a.csv", f"x\n{2**63 - 1}\n", {}, [2**63 - 1]),
        ("a.csv", "X,y\n1,2\n", {}, [1]),
        ("a.csv", "x\n" + "long " * 100_000, {}, ["long " * 100_000]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_a_column_holds(table, name, content, options, expected):
    assert_same(table(name, content, inputs="x", **options), expected)


def test_columns_with_no_name_or_the_same_one_are_called_as_in_pandas(table, tmp_path):
    pandas = pytest.importorskip("pandas")
    for content in (",a,b,a,a\n0,1,2,3,4\n", "0,1,2\n3,2,1\n", "v1,v2,,\nham,Hello,,\nspam,Win,big,now\n"):
        assert list(table("a.csv", content)[0]) == list(pandas.read_csv(tmp_path / "a.csv"))


def test_a_late_row_decides_the_type_of_the_early_ones(table, small_chunks, caplog):
    samples = table("a.csv", "x,y,z\n" + "1,1.10,3\n" * 110 + "2.5,n/a,\n")
    assert_same([samples[0], samples[-1]], [{"x": 1.0, "y": "1.10", "z": 3}, {"x": 2.5, "y": "n/a", "z": None}])
    [warning] = caplog.messages
    assert "(line 112) has 'n/a' in 'y', so that whole column is text" in warning
    samples = table("a.jsonl", '{"x": 1, "box": [[1]]}\n' * 100 + '{"x": 2.5, "box": [[0.5]], "new": "yes"}')
    assert_same(samples[0], {"x": 1.0, "box": [[1.0]], "new": None})


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_parts_with_other_orders_and_kinds_of_number(table, tmp_path, suffix):
    pandas = pytest.importorskip("pandas")

    def write(name, **columns):
        frame, file = pandas.DataFrame(columns), tmp_path / f"{name}.{suffix}"
        options = {"orient": "records", "lines": True} if suffix == "jsonl" else {"index": False}
        getattr(frame, f"to_{suffix.removesuffix('l')}")(file, **options)

    write("1", x=[1, 2], y=["b", "a"]), write("2", y=["c"], x=[2.5])
    assert_same(table(f"*.{suffix}", inputs="x", targets="y"), [[1.0, 1], [2.0, 0], [2.5, 2]])
    write("3", x=[4], why=["a"])
    with pytest.raises(UsageError, match=rf"3\.{suffix} (lacks these columns|\(line 1\) has nothing in).* 'y'"):
        table(f"*.{suffix}", inputs="x", targets="y")


def labelled(table, labels, **options):
    content = "x;y\n" + "".join(f"1;{label}\n" for label in labels)
    return [target for _, target in plain(table("a.csv", content, inputs=["x"], targets="y", **options))]


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        *[([f.format(1), f.format(2)], "looks like numbers") for f in ("{}%", "{},5", "$ {}", "{} 200", "({})")],
        (["950", "1,200", "15,000"], r"line 3.* '1,200'"),
        (["0", "1", "1", "?"], r"line 5.* '\?'"),
        (["below limit"] * 50 + [f"{n}.5" for n in range(30)], "line 2.* 'below limit'"),
        (["cat", "dog", "Cat", "cat"], "line 4.* 'Cat', and others have 'cat'"),
        (["m", "f", "M", "F"], "'M', and others have 'm'"),
        (["New York", "New\N{NO-BREAK SPACE}York."], "Spell them alike"),
        (["up", "#DIV/0!"], "stands for a missing value"),
        (["EU", "NA"], "line 3.* 'NA', which usually stands for a missing value"),
        (["01", "1", "1.1", "1.10"], "'1', and another has '01'"),
    ],
)
def test_labels_that_would_be_the_wrong_classes_must_be_listed(table, labels, words):
    with pytest.raises(UsageError, match=words):
        labelled(table, labels)
    classes = list(dict.fromkeys(labels))
    assert labelled(table, labels, classes=classes) == list(map(classes.index, labels))


@pytest.mark.parametrize(
    "labels",
    [
        sorted(string.digits + string.ascii_letters),
        ["18-24", "25-34", "65+"],
        ["<=50K", ">50K"],
        ["+", "-", ".", "?", "None"],
        ["1_2", "2_1"],
    ],
)
def test_harmless_labels(table, labels):
    assert labelled(table, labels) == list(range(len(labels)))


def test_labels_that_are_numbers_or_the_same_text(table):
    assert labelled(table, ["07", "10"]) == [7, 10]
    assert labelled(table, ["07", "10"], classes=[10, 7]) == [1, 0]
    assert labelled(table, ["1", "0"], classes=["1", "0"]) == [0, 1]
    assert labelled(table, ["caf\xe9", " cafe\u0301", "tea"]) == [0, 0, 1]
    mixed = '{"x": "1.5", "y": 1}\n{"x": 2, "y": "0"}'
    assert_same(table("a.jsonl", mixed, inputs=["x"], targets="y"), [[[1.5], 1], [[2.0], 0]])


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "x,y\n1,2\n\nnan,3\n", r"Sample 1 of .* \(line 4\) has NaN in 'x'"),
        ("a.jsonl", '{"x": 1, "y": NaN}', r"\(line 1\) has NaN in 'y'"),
        ("a.jsonl", '{"x": 1, "y": "cat"}\n{"x": 1, "y": NaN}', r"\(line 2\) has NaN in 'y'"),
        ("a.jsonl", '{"x": 1, "y": 1}\n{"x": 1, "y": "cat"}', r"\(line 2\) has the text 'cat' in 'y'"),
        ("a.csv", "x;y;rate\n950;0;1,5\n1.200;1;2,25\n", "1.200 in 'x' could also mean 1200"),
        ("a.csv", "Exported,today\nx,y\n1,2\n", r"\(line 2\) has that name. Take out the lines above"),
        ("a.tsv", "gj04\t1\ngj04\t0\n", 'list the names in "columns"'),
    ],
)
def test_a_column_that_cannot_be_used(table, name, content, words):
    with pytest.raises(UsageError, match=words):
        table(name, content, inputs=["x"], targets="y")


def test_a_gap_does_no_harm_in_a_column_that_is_not_used(table):
    assert_same(table("a.jsonl", '{"x": 1, "z": NaN}\n{"x": 2, "z": 1.0}\n{"x": 3}', inputs="x"), [1, 2, 3])


@pytest.mark.parametrize("options", [{"delimiter": "::"}, {"quoted": "no"}, {"columns": "xy"}, {"columns": ["x", "x"]}])
def test_a_bad_argument(table, options):
    with pytest.raises(UsageError, match=f'"{next(iter(options))}" should be'):
        table("a.csv", CLEAN, **options)


def test_a_header_does_not_become_a_row_under_other_names(table):
    with pytest.raises(UsageError, match=r"Line 1 .* names the columns"):
        table("a.csv", "Sentence,Label\ngood,pos\n", columns=["text", "label"])
