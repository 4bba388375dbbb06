"""Tables that other programs wrote come back as they were written."""

import csv
import io
import json
import random

import pytest

from framework import UsageError
from tests.data.tables.samples import assert_same, plain

pandas = pytest.importorskip("pandas")
pa = pytest.importorskip("pyarrow")

WORDS = ["film", "NA", "null", "it's", "naïve", "世界", "1978-05-14", "12", "a,b", "c;d", "e|f", "\\", "#", "  "]
MARKS = ['"', '""', '"quoted"', '"opens', 'closes"', '12"']
BREAKS = ["\n", "\r\n", "\t", "\n\n"]


def random_rows(rng, words):
    def text():
        return " ".join([*rng.choices(words, k=rng.randrange(3)), "word", *rng.choices(words, k=rng.randrange(3))])

    makers = {
        "whole": lambda: rng.randrange(-(10**12), 10**12),
        "decimal": lambda: rng.randrange(-999, 999) / 8 * 2.0 ** rng.choice([0, -40, 70]),  # float32 holds these
        "truth": lambda: rng.random() < 0.5,
        "code": lambda: f"{rng.randrange(100):03}",
        "other": text,
    }
    names = ["text", *rng.sample(sorted(makers), rng.randint(1, 5))]
    rng.shuffle(names)
    return [{name: makers.get(name, text)() for name in names} for _ in range(rng.randint(1, 30))]


def with_csv(rows, rng, delimiter):
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def with_pandas(rows, rng, delimiter):
    return rng.choice(["", "\ufeff"]) + pandas.DataFrame(rows).to_csv(sep=delimiter, index=False)


@pytest.mark.parametrize("write", [with_csv, with_pandas])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_quoted_files(table, small_chunks, write, delimiter):
    for seed in range(25):
        rng = random.Random(f"{seed}{delimiter}")
        rows = random_rows(rng, WORDS + rng.choice([[], MARKS]) + rng.choice([[], BREAKS]))
        assert_same(table("a.tsv" if delimiter == "\t" else "a.csv", write(rows, rng, delimiter)), rows)


def test_files_that_never_quote_as_in_glue(table, small_chunks):
    for seed in range(100):
        rng = random.Random(seed)
        rows = random_rows(rng, WORDS * rng.choice([1, 5]) + MARKS)
        lines = ["\t".join(map(str, cells)) for cells in [rows[0], *(row.values() for row in rows)]]
        assert_same(table("a.tsv", rng.choice(["\n", "\r\n"]).join(lines)), rows)


def test_ten_thousand_sentences_with_lone_quotation_marks(table):
    rng = random.Random(0)
    forms = rng.choices(["sentence {}", '"sentence {}', 'sentence {}"'], [98, 1, 1], k=10_000)
    sentences = [form.format(number) for number, form in enumerate(forms)]
    lines = ["text\tlabel", *(f"{text}\t1" for text in sentences)]
    assert list(table("a.tsv", "\n".join(lines), inputs="text")) == sentences
    lines[7000] = "no label"
    with pytest.raises(UsageError, match=r"Line 7001 of .* has 1 cell, but"):
        table("a.tsv", "\n".join(lines))


def test_json_in_each_of_its_forms(table, small_chunks):
    extras = [None, 7, "12", True, 2**70, "\ud83d", {"a": 1}, {"b": [{"c": None}]}, ["x", 1], {}]
    for seed in range(40):
        rng = random.Random(seed)
        rows = random_rows(rng, WORDS + MARKS + BREAKS + ["\u2028", "]", "}"])
        for row in rows:
            row |= {"ids": rng.choices(range(99), k=rng.randrange(4)), "any": {"value": rng.choice(extras)}}
        lines = "".join(json.dumps(row) + rng.choice(["\n", "\r\n", "\n \n"]) for row in rows)
        assert plain(table("a.jsonl", lines)) == rows
        assert plain(table("a.json", json.dumps(rows, indent=rng.choice([None, 2])))) == rows


def test_json_names_the_line_wherever_it_is_bad(table, small_chunks):
    for line in range(1, 21):
        for bad in ['{"x": 1,}', '{"x": "open}', '{"x": 1', "{'x': 1}", "7", '{"x": 1, "x": 2}']:
            lines = ['{"x": "fine"}'] * 20
            lines[line - 1] = bad
            with pytest.raises(UsageError, match=rf"^Line {line} of .*a\.jsonl does not read as JSON"):
                table("a.jsonl", "\n".join(lines))


def test_parquet_and_arrow(table, small_chunks, tmp_path):
    from pyarrow import feather, parquet

    for seed in range(5):
        rows = random_rows(random.Random(seed), WORDS + MARKS + BREAKS)
        stored = pa.Table.from_pylist([*rows, dict.fromkeys(rows[0])] if seed % 2 else rows)
        parquet.write_table(stored, tmp_path / "a.parquet", row_group_size=7)
        feather.write_feather(stored, tmp_path / f"{seed}.feather.arrow")
        with pa.ipc.new_stream(str(tmp_path / f"{seed}.arrow"), stored.schema) as writer:
            writer.write_table(stored, max_chunksize=4)
        for name in ("a.parquet", f"{seed}.feather.arrow", f"{seed}.arrow"):
            assert_same(table(name), rows)


def test_categories_of_pandas_are_labels(table, tmp_path):
    pandas.DataFrame({"x": [1, 2], "y": pandas.Categorical(["dog", "cat"])}).to_parquet(tmp_path / "a.parquet")
    assert_same(table("a.parquet", inputs="x", targets="y"), [[1, 1], [2, 0]])


def test_features_of_hugging_face_datasets(table, tmp_path):
    datasets, image = pytest.importorskip("datasets"), pytest.importorskip("PIL.Image")
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["a", "b"])}
    features["grid"] = datasets.Array2D((1, 2), "int32")
    row = {"image": [image.new("L", (2, 3), 9)], "label": [1], "grid": [[[4, 5]]]}
    saved = datasets.Dataset.from_dict(row, features=datasets.Features(features))
    saved.to_parquet(tmp_path / "a.parquet")
    saved.save_to_disk(tmp_path / "saved")
    for name in ("a.parquet", "saved/*.arrow"):
        [sample] = plain(table(name))
        assert (sample["image"].tobytes(), sample["label"], sample["grid"]) == (bytes([9] * 6), 1, [[4, 5]])
