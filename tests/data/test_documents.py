"""The dataset `documents`, against a packing by `datasets` and the tokenizer."""

import bz2
import gzip
import hashlib
import itertools
import json
import logging
import os
import random
import signal
import time
from datetime import timedelta

import pytest
import torch

from framework.data.datasets import build_dataset
from framework.data.datasets.corpus import cache, encoding, reading, tokenizing
from framework.data.datasets.documents import Documents, check_held_out, wait_for_tokenizing
from framework.data.datasets.origins import file_of
from framework.distributed.group import join
from framework.errors import UsageError
from tests.support import huggingface
from tests.support.groups import in_group
from tests.support.huggingface import write_rows

transformers = pytest.importorskip("transformers")
pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

WORDS = [
    "the",
    "King's",
    "1234567",
    "naïve",
    "日本語のテキスト",
    "🙂",
    "  ",
    "\n",
    "\n\n",
    "end.",
    "(a)",
    "\t",
    "x" * 30,
]
TEXTS = ["One.", "Two\nlines.", "Drei: äöü 日本"]
REAL = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"]
REAL += ["FacebookAI/roberta-base", "google-bert/bert-base-cased"]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def by_bytes():
    return huggingface.byte_tokenizer(None)


def some_texts(count, longest=60, seed=0):
    rng = random.Random(seed)
    return [f"{n} " + " ".join(rng.choices(WORDS, k=rng.randint(0, longest))) for n in range(count)]


def jsonl(file, texts):
    return write_rows(file, [{"text": text} for text in texts])


def stream_of(dataset):
    rows = [sample["input_ids"].tolist() for sample in dataset]
    return [*itertools.chain.from_iterable(row[:-1] for row in rows), rows[-1][-1]]


def texts_of(dataset):
    *texts, after_the_last = dataset.tokenizer.decode(stream_of(dataset)).split("<eos>")
    assert after_the_last == ""
    return texts


def corpora(tmp_path):
    return [folder for folder in (tmp_path / "cache/samerun/documents").iterdir() if folder.is_dir()]


def like_llama_2():
    """It puts a space before any text and a BOS before that, and splits no words."""
    from tokenizers import Tokenizer, models, normalizers, processors, trainers

    core = Tokenizer(models.BPE(unk_token="<unk>"))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    core.train_from_iterator(some_texts(50), trainer)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


@pytest.fixture(scope="module", params=[*REAL, "like Llama 2"])
def real(request):
    """A tokenizer, and how it encodes a whole document by itself."""
    if request.param not in REAL:
        tokenizer = like_llama_2()
    else:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(request.param)
        except OSError:
            pytest.skip(f"needs the tokenizer of {request.param}")
    ends_itself = any(kind in request.param for kind in ("t5", "bert-base", "roberta"))
    end = [] if ends_itself else [tokenizer.eos_token_id]
    return tokenizer, lambda text: tokenizer(text, verbose=False).input_ids + end


def test_rows_are_those_of_a_packing_with_datasets(tmp_path, real):
    datasets, (tokenizer, encode) = pytest.importorskip("datasets"), real
    path = jsonl(tmp_path / "a.jsonl", some_texts(200))
    table = datasets.Dataset.from_json(path, cache_dir=str(tmp_path / "datasets"))
    documents = [encode(row["text"]) for row in table]
    ids = list(itertools.chain.from_iterable(documents))
    is_first = [place == 0 for document in documents for place in range(len(document))]
    dataset = Documents(path, 32, tokenizer=tokenizer)
    assert [row["input_ids"].tolist() for row in dataset] == [ids[at : at + 33] for at in range(0, len(ids) - 1, 32)]
    predicted = []
    for number, row in enumerate(dataset):
        positions = row["position_ids"].tolist()
        assert positions[0] == 0 and all(now in (0, before + 1) for before, now in itertools.pairwise(positions))
        predicted += [32 * number + place for place, position in enumerate(positions) if position]
    assert predicted == [place for place, first in enumerate(is_first) if not first]
    joined = Documents(path, 32, tokenizer=tokenizer, separate=False)
    assert stream_of(joined) == ids and joined[0].keys() == {"input_ids"} and not joined.is_packed


@pytest.mark.parametrize("spaces", [" ", ""])
def test_a_long_text_has_the_tokens_of_encoding_it_whole(tmp_path, monkeypatch, real, spaces):
    monkeypatch.setattr(reading, "_BLOCK", 700)
    monkeypatch.setattr(encoding, "PIECE", 1000)
    (tokenizer, encode), words = real, WORDS if spaces else ["日本語の", "テキスト", "。", "a1"]
    text = spaces.join(random.Random(0).choices(words, k=8000))
    (tmp_path / "book.txt").write_text(text)
    encoded, plain = [], encoding.Encoder.encode
    monkeypatch.setattr(encoding.Encoder, "encode", lambda self, pieces: plain(self, encoded.extend(pieces) or pieces))
    assert stream_of(Documents(tmp_path / "book.txt", 512, tokenizer=tokenizer)) == encode(text)
    assert max(len(piece.text) for piece in encoded) <= 2000 < len(text) / 10


def test_the_name_of_a_special_token_stays_text(tmp_path, real):
    tokenizer, _ = real
    end = tokenizer.eos_token or tokenizer.sep_token
    dataset = Documents(jsonl(tmp_path / "a.jsonl", [f"the{end}the {end} {end}"]), 99, tokenizer=tokenizer)
    assert stream_of(dataset).count(tokenizer.convert_tokens_to_ids(end)) == 1
    assert tokenizer(f"the{end}").input_ids.count(tokenizer.convert_tokens_to_ids(end)) >= 1  # it is left as it was


def test_a_tokenizer_that_truncates_or_has_large_ids_loses_nothing(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    core = Tokenizer(models.WordLevel({f"w{n}": n for n in range(70_000)}, unk_token="w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.enable_truncation(2)
    path = jsonl(tmp_path / "a.jsonl", ["w69999 w5 w65536"])
    with pytest.raises(UsageError, match="no token to end a document"):
        Documents(path, 8, tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=core))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")
    assert stream_of(Documents(path, 8, tokenizer=tokenizer)) == [69999, 5, 65536, 70000]


def zstd(data):
    """In two frames, as joined files have."""
    return b"".join(pa.compress(half, "zstd", asbytes=True) for half in (data[:9], data[9:]))


LINES = [json.dumps({"id": n, "text": text}, ensure_ascii=False) for n, text in enumerate(TEXTS)]
PLAIN = "\n".join(LINES).encode()
SAVED = {
    "no last newline.jsonl": PLAIN,
    "windows.JSONL": ("\ufeff" + "\r\n\r\n".join(LINES) + "\r\n").encode(),
    "gaps.jsonl": b'{"text": null}\n{"text": ""}\n' + PLAIN + b'\n{"text": " \\n"}\n\n',
    "array.json": f"[{','.join(LINES)}]".encode(),
    "a.json.gz": gzip.compress(PLAIN),
    "a.jsonl.bz2": bz2.compress(PLAIN),
    "a.jsonl.zst": zstd(PLAIN),
    "a.txt": "\n\n".join(TEXTS).encode(),
    "a.txt.zst": zstd("\n\n".join(TEXTS).encode()),
    "windows.txt": ("\ufeff\n" + "\n \n\n\n\n".join(TEXTS) + "\n").replace("\n", "\r\n").encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, by_bytes, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert texts_of(Documents(name, 5, tokenizer=by_bytes, separator="\n\n", root=tmp_path)) == TEXTS


@pytest.mark.parametrize("kind", ["string", "large_string", "binary"])
def test_parquet(tmp_path, by_bytes, kind):
    table = pa.table({"body": pa.array([None, *TEXTS, ""]).cast(kind), "id": range(5)})
    parquet.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    dataset = Documents(tmp_path / "a.parquet", 99, "body", by_bytes)
    assert texts_of(dataset) == TEXTS and dataset.file_of(0) == "a.parquet:2, a.parquet:3, a.parquet:4"
    with pytest.raises(UsageError, match=r"a\.parquet has no column 'text'.*body"):
        Documents(tmp_path / "a.parquet", 5, tokenizer=by_bytes)


@pytest.mark.parametrize("separator", ["\n\n", "<|end|>", "\n"])
def test_a_separator_is_found_wherever_the_blocks_end(tmp_path, monkeypatch, by_bytes, separator):
    monkeypatch.setattr(reading, "_BLOCK", 16)
    texts = [text.replace("\n", "") for text in some_texts(100, longest=20)]
    (tmp_path / "a.txt").write_text(f"\n{separator}\n".join(texts))
    assert texts_of(Documents(tmp_path / "a.txt", 64, tokenizer=by_bytes, separator=separator)) == texts
    prompts = Documents(tmp_path / "a.txt", 999, tokenizer=by_bytes, separator=separator, to_predict=True)
    step = 2 + separator.count("\n")
    assert list(map(prompts.file_of, range(100))) == [f"a.txt:{1 + step * n}" for n in range(100)]


def test_a_folder_a_glob_and_a_list(tmp_path, monkeypatch, by_bytes):
    monkeypatch.setattr(cache, "_MANY_FILES", 2)
    (tmp_path / "c/deep").mkdir(parents=True)
    files = {"10.txt": "ten\n", "2.txt": "two", "deep/wiki_00": "deep", "empty.txt": ""}
    for name, text in (files | {"README.md": "no", ".DS_Store": "\0"}).items():
        (tmp_path / "c" / name).write_text(text)
    jsonl(tmp_path / "c/rows.jsonl", ["row"])
    for path, texts in [
        ("c", ["two", "ten\n", "deep", "row"]),
        ("c/*.txt", ["two", "ten\n"]),
        ("c/deep/**", ["deep"]),
        (["c/rows.jsonl", "c/deep"], ["row", "deep"]),
    ]:
        assert texts_of(Documents(path, 3, tokenizer=by_bytes, root=tmp_path)) == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b}\n', r"Line 3 of .*a\.jsonl does not read as JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"txet": "b"}\n', r"Line 2 of .*a\.jsonl has no 'text'.*'txet'"),
        ("a.jsonl", b'{"text": "a"}\n{"text": [1]}\n', r"Line 2 of .*a\.jsonl has \[1\] in 'text'"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\\ud83d"}\n', r"Line 2 of .*a\.jsonl has a broken character"),
        ("a.txt", b"a\nb\nna\xefve", r"Line 3 of .*a\.txt is not UTF-8"),
        ("a.txt", "text".encode("utf-16"), r"a\.txt is not text in UTF-8"),
        ("a.txt", PLAIN, r"a\.txt holds rows of JSON"),
        ("a.txt", b" \n", r"no text in .*a\.txt"),
        ("a.csv", b"text\na\n", r"a\.csv is a table"),
        ("a.jsonl.gz", gzip.compress(PLAIN)[:-12], r"a\.jsonl\.gz does not read as JSON"),
        ("a.txt.zst", zstd(b"some text that is cut short")[:-3], r"a\.txt\.zst does not read as text"),
        ("a.parquet", b"PAR1", r"a\.parquet does not read as Parquet"),
    ],
)
def test_a_bad_file_is_named(tmp_path, by_bytes, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        Documents(tmp_path / name, 8, tokenizer=by_bytes)


@pytest.mark.parametrize(
    "wrong",
    [{"length": 0}, {"separate": "no"}, {"separator": ""}, {"held_out": 5}, {"split": "test"}, {"split": "val"}],
)
def test_a_bad_argument_is_named(tmp_path, by_bytes, wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        Documents(jsonl(tmp_path / "a.jsonl", TEXTS), **{"length": 8, "tokenizer": by_bytes} | wrong)


def test_the_held_out_part_is_a_fair_sample_and_shares_no_document(tmp_path, by_bytes):
    texts = [f"topic {topic} number {n}" for topic in range(4) for n in range(1000)]
    entry = {"name": "documents", "path": jsonl(tmp_path / "a.jsonl", texts + texts[:500]), "length": 50}
    entry |= {"tokenizer": by_bytes, "held_out": 0.1}
    train, val = (build_dataset(entry, where, None) for where in ("data.train", "data.evaluate.val"))
    kept, held = texts_of(train), texts_of(val)
    assert sorted(kept + held) == sorted(texts + texts[:500]) and set(kept).isdisjoint(held)
    assert all(70 < sum(text.startswith(f"topic {topic}") for text in set(held)) < 130 for topic in range(4))
    assert len(corpora(tmp_path)) == 1
    draws = {text: int.from_bytes(hashlib.sha256(text.encode()).digest()[:4], "little") / 2**32 for text in texts}
    assert set(held) == {text for text in texts if draws[text] < 0.1}  # stored runs count on this very choice
    assert file_of(val, 0).startswith(f"a.jsonl:{texts.index(held[0]) + 1},")
    check_held_out(train, {"val": val})
    for share in (0, 0.05):
        with pytest.raises(UsageError, match="the training set has some of them too"):
            check_held_out(build_dataset(entry | {"held_out": share}, "data.train", None), {"val": val})
    grown = entry | {"path": [jsonl(tmp_path / "b.jsonl", some_texts(50)), entry["path"]]}
    assert texts_of(build_dataset(grown, "data.evaluate.val", None))[-len(held) :] == held


def test_one_document_cannot_be_split(tmp_path, by_bytes):
    (tmp_path / "a.txt").write_text("All in one.\n\nStill.")
    with pytest.raises(UsageError, match=r'none of the 1 documents.*"separator"'):
        Documents(tmp_path / "a.txt", 8, tokenizer=by_bytes, held_out=0.001, split="val")


def test_to_predict_each_document_begins_a_sample(tmp_path, by_bytes):
    path = jsonl(tmp_path / "a.jsonl", ["a", "abcde", "abcdef", "abcdefghij"])
    dataset = Documents(path, 4, tokenizer=by_bytes, to_predict=True)
    assert [by_bytes.decode(row["input_ids"]) for row in dataset] == [
        "a",
        "abcde",
        "abcde",
        "ef",
        "abcde",
        "efghi",
        "ij",
    ]


def test_the_cache_follows_the_content_and_not_the_names(tmp_path, monkeypatch, by_bytes):
    file = tmp_path / "a.jsonl"
    write_rows(file, [{"text": "one", "title": "t"}])
    assert texts_of(Documents(file, 8, tokenizer=by_bytes)) == ["one"]
    before = file.stat()
    write_rows(file, [{"text": "two", "title": "t"}])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert texts_of(Documents(file, 8, tokenizer=by_bytes)) == ["two"]
    assert texts_of(Documents(file, 8, "title", by_bytes)) == ["t"]
    extended, other_end = huggingface.byte_tokenizer(None), huggingface.byte_tokenizer(None)
    extended.add_tokens(["two"])
    other_end.eos_token = "<bos>"
    assert len(stream_of(Documents(file, 8, tokenizer=extended))) == 2
    assert stream_of(Documents(file, 8, tokenizer=other_end))[-1] == by_bytes.bos_token_id
    monkeypatch.setattr(cache, "tokenize", None)
    moved = file.rename(tmp_path / "b.jsonl")
    assert texts_of(Documents(moved, 2, tokenizer=huggingface.byte_tokenizer(), separate=False)) == ["two"]
    monkeypatch.setattr(cache, "content_digest", None)
    assert texts_of(Documents(moved, 3, tokenizer=by_bytes)) == ["two"]


@pytest.mark.parametrize("name", ["tokens.bin", "documents.bin", "totals.json"])
def test_a_damaged_cache_is_made_again(tmp_path, by_bytes, name):
    Documents(path := jsonl(tmp_path / "a.jsonl", TEXTS), 8, tokenizer=by_bytes)
    os.truncate(corpora(tmp_path)[0] / name, 10)
    assert texts_of(Documents(path, 8, tokenizer=by_bytes)) == TEXTS


def test_a_file_that_changes_meanwhile_leaves_no_wrong_tokens(tmp_path, monkeypatch, by_bytes):
    file = tmp_path / "a.jsonl"

    def edit_first(*args):
        jsonl(file, ["edited"])
        return reading.read_fragments(*args)

    jsonl(file, TEXTS)
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="changed while it was being read"):
        patch.setattr(tokenizing, "read_fragments", edit_first)
        Documents(file, 8, tokenizer=by_bytes)
    assert texts_of(Documents(jsonl(file, TEXTS), 8, tokenizer=by_bytes)) == TEXTS


def tokenize_counting(folder, kill_after=None):
    """Returns the tokens, and the characters that this process encoded for them."""
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    encoding.PIECE = tokenizing.PIECE = reading._BLOCK = 1000
    tokenizing._SAVE_EVERY, encode, counts = 0, encoding.Encoder.encode, []

    def counting(self, pieces):
        counts.append(sum(len(piece.text) for piece in pieces))
        progress = [json.loads(file.read_text()) for file in folder.glob("cache/*/documents/*/progress.json")]
        if kill_after and progress and progress[0]["tokens"] > kill_after:
            os.kill(os.getpid(), signal.SIGKILL)
        return encode(self, pieces)

    encoding.Encoder.encode = counting
    return texts_of(Documents(folder / "c", 64, tokenizer=huggingface.byte_tokenizer(None))), sum(counts)


def two_files(folder):
    (folder / "c").mkdir()
    texts = [*some_texts(600), " ".join(some_texts(1500, seed=1))]
    (folder / "c/a.jsonl.gz").write_bytes(
        gzip.compress("\n".join(json.dumps({"text": t}) for t in texts[:-1]).encode())
    )
    (folder / "c/b.txt").write_text(texts[-1])
    return texts


def test_it_goes_on_after_kills(tmp_path):
    texts = two_files(tmp_path)
    for tokens in (50_000, 300_000):  # among short documents, and within a long one
        with pytest.raises(FileNotFoundError, match="result"):
            in_group(1, tokenize_counting, tmp_path, kill_after=tokens)
    [(found, encoded)] = in_group(1, tokenize_counting, tmp_path)
    assert found == texts and 0 < encoded < sum(map(len, texts)) / 2


def test_one_process_tokenizes_for_all(tmp_path):
    texts = two_files(tmp_path)
    results = in_group(3, tokenize_counting, tmp_path)
    assert [found for found, _ in results] == [texts] * 3
    assert sorted(encoded for _, encoded in results) == [0, 0, sum(map(len, texts))]


def on_hosts_with_their_own_caches(folder):
    context = join("cpu")
    os.environ["XDG_CACHE_HOME"] = str(folder / f"cache{context.rank}")
    dataset = Documents(folder / "a.jsonl", 8, tokenizer=huggingface.byte_tokenizer(None))
    backend = torch.distributed.group.WORLD._get_backend(context.device)
    context.barrier()
    backend._set_default_timeout(timedelta(seconds=0.3))
    time.sleep(1.5 * context.rank)
    wait_for_tokenizing([dataset], context)
    afterwards = backend.options._timeout.total_seconds()
    backend._set_default_timeout(context.timeout)
    return afterwards


def test_ranks_wait_beyond_the_timeout_for_a_slower_host(tmp_path):
    jsonl(tmp_path / "a.jsonl", TEXTS)
    assert in_group(2, on_hosts_with_their_own_caches, tmp_path) == [0.3, 0.3]


def test_it_shows_its_progress(tmp_path, monkeypatch, caplog, by_bytes):
    monkeypatch.setattr(tokenizing, "_SAVE_EVERY", 0)
    monkeypatch.setattr(cache, "_LOG_EVERY", 0)
    (tmp_path / "a.txt").write_text("word " * 300_000)
    with caplog.at_level(logging.INFO, "framework"):
        Documents(tmp_path / "a.txt", 8, tokenizer=by_bytes)
    shares = [int(line.split()[1][:-1]) for line in caplog.messages if line.startswith("Tokenizing:")]
    assert shares == sorted(shares) and shares[0] < 70 and shares[-1] == 100
    assert caplog.messages[-1] == "Tokenized: 1 document with 1,500,001 tokens."
