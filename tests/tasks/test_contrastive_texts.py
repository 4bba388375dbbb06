"""The task contrastive on texts, against sentence-transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from framework import UsageError
from framework.huggingface.sentence_files import read_recipe
from framework.tasks.contrastive import ContrastiveTrainer
from tests.support import files, huggingface
from tests.support.groups import in_group
from tests.support.project import ROOT

transformers = pytest.importorskip("transformers")
library = pytest.importorskip("sentence_transformers")

from sentence_transformers.sentence_transformer import evaluation, losses, modules  # noqa: E402

pytestmark = pytest.mark.slow

DIARY = list(map(json.loads, (ROOT / "trainers/data/diary/val.jsonl").read_text().splitlines()))
ROWS = [row | {"negative": other["entry"]} for row, other in zip(DIARY[:7], DIARY[7:14], strict=True)]
TEXTS = [" A Short one ", "Rain, all day long. " * 9, "7"]


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    """By kind, as transformers alone saves them. None has dropout."""
    folder = tmp_path_factory.mktemp("encoders")
    found = {kind: huggingface.saved_model(folder, kind) for kind in ("bert", "llama", "t5")}
    sizes = {"vocab_size": 300, "pad_token_id": 0, "max_position_embeddings": 64}
    config = transformers.DistilBertConfig(**sizes, dim=16, hidden_dim=8, n_heads=2, dropout=0, attention_dropout=0)
    transformers.DistilBertModel(config).save_pretrained(folder / "distilbert")
    found["distilbert"] = str(folder / "distilbert")
    for path in found.values():
        Path(path, "chat_template.jinja").unlink(missing_ok=True)  # in which that library would wrap each text
        huggingface.tokenizer(template=None).save_pretrained(path)
    return found | {"chat": huggingface.saved_model(folder / "chat")}


def saved(folder, encoder, pooling, *more, **options):
    first = modules.Transformer(encoder, max_seq_length=20)
    library.SentenceTransformer(modules=[first, modules.Pooling(16, pooling), *more], **options).save(
        str(folder), create_model_card=False
    )
    return str(folder)


def config(folder, model, rows=ROWS, entry=(), **options):
    return {
        "out_dir": folder / "run",
        "model": {"name": "huggingface", "model": model, **dict(entry)},
        "data": {"train": rows},
        "optim": {"name": "SGD", "lr": 0.1},
        "train": {"batch_size": len(rows), "micro_batch_size": 3, "iters": 1},
        "contrastive": options,
    }


@torch.no_grad()
def assert_embeds_alike(trainer, theirs):
    trainer.model.eval()
    for column, inputs in enumerate(trainer.collate([(text, text) for text in TEXTS])):
        expected = (theirs.encode_document if column else theirs.encode_query)(TEXTS, convert_to_tensor=True)
        torch.testing.assert_close(trainer.encode(inputs, column), expected)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("kind", ["bert", "distilbert", "llama", "t5"])
def test_the_loss_and_one_update_are_those_of_sentence_transformers(tmp_path, encoders, kind, symmetric):
    (trainer := ContrastiveTrainer(config(tmp_path, encoders[kind], symmetric=symmetric))).train()
    theirs = library.SentenceTransformer(encoders[kind])
    both = {"directions": ("query_to_doc", "doc_to_query"), "partition_mode": "per_direction"}
    criterion = losses.MultipleNegativesRankingLoss(theirs, **both if symmetric else {})
    (loss := criterion([theirs.preprocess([row[name] for row in ROWS]) for name in ROWS[0]], None)).backward()
    assert files.curve(tmp_path / "run", "train/loss") == {1: pytest.approx(loss.item(), rel=1e-5)}
    ours = dict(trainer.model.named_parameters())
    expected = {name: p - 0.1 * p.grad for name, p in theirs[0].model.named_parameters() if p.grad is not None}
    torch.testing.assert_close({name: ours[name] for name in expected}, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("pooling", [*modules.Pooling.POOLING_MODES, ("mean", "cls")], ids=str)
def test_a_model_embeds_as_its_files_say(tmp_path, encoders, pooling):
    model = saved(tmp_path / "model", encoders["bert"], pooling)
    assert_embeds_alike(ContrastiveTrainer(config(tmp_path, model)), library.SentenceTransformer(model))


def test_a_model_of_the_hub_embeds_as_its_files_say(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        theirs = library.SentenceTransformer(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    trainer = ContrastiveTrainer(config(tmp_path, name))
    assert_embeds_alike(trainer, theirs)
    assert trainer.collate([("day " * 600, "night")])[0]["input_ids"].shape == (1, 256)


def test_a_plain_encoder_of_the_hub_has_no_such_files():
    name = "distilbert/distilgpt2"
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    assert read_recipe({"model": name}) is None


def test_a_cache_that_cannot_tell_how_to_embed_is_not_guessed_at(tmp_path, encoders):
    repository, commit = tmp_path / "cache/models--someone--encoder", "0" * 40
    shutil.copytree(encoders["distilbert"], repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    entry = {"cache_dir": str(tmp_path / "cache"), "local_files_only": True}
    with pytest.raises(UsageError, match="Run once with a connection"):
        ContrastiveTrainer(config(tmp_path, "someone/encoder", entry=entry))
    ContrastiveTrainer(config(tmp_path, "someone/encoder", entry=entry, pooling="mean")).train()


def edit(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def test_what_would_embed_otherwise_is_refused(tmp_path, encoders):
    def refused(model, message, **options):
        with pytest.raises(UsageError, match=message):
            ContrastiveTrainer(config(tmp_path, model, **options)).train()

    refused(saved(tmp_path / "dense", encoders["bert"], "mean", modules.Dense(16, 4)), "Pooling, Dense")
    refused(saved(tmp_path / "chat", encoders["chat"], "mean"), "modality_config")
    refused(encoders["distilbert"], "64 positions", max_length=65)
    refused(encoders["bert"], "nothing of a text is left", max_length=2, query_prompt="Find it for me: ")
    refused(encoders["bert"], "the number 1 where a text", rows=[("a cat", "a kitten", 1)] * 3)
    shutil.copytree(encoders["bert"], tmp_path / "bare", ignore=shutil.ignore_patterns("*token*", "vocab*"))
    refused(str(tmp_path / "bare"), "has no vocabulary")
    table = {"name": "table", "path": "pairs.csv", "inputs": "q", "targets": "a"}
    with pytest.raises(UsageError, match=r"contrastive.columns to \['q', 'a'\]"):
        ContrastiveTrainer(config(tmp_path, encoders["bert"]) | {"data": {"train": table}})
    refused(encoders["bert"], "no last_hidden_state", entry={"auto_class": "AutoModelForMaskedLM"})
    model = saved(tmp_path / "model", encoders["bert"], "mean")
    edit(f"{model}/1_Pooling/config.json", include_prompt=False)
    refused(model, "out of the pooling", query_prompt="Find: ")
    edit(f"{model}/sentence_bert_config.json", query_length=8)
    refused(model, "query_length = 8")


def test_retrieval_is_that_of_their_evaluator(tmp_path, encoders):
    rows = [row | {"negative": other["entry"]} for row, other in zip(DIARY[:30], DIARY[25:55], strict=True)]
    rows += [rows[0] | {"entry": "a second answer"}, rows[1] | {"query": "a second question"}, rows[2]]
    configs = config(tmp_path, encoders["t5"], rows) | {"data": {"train": rows, "evaluate": {"val": rows}}}
    relevant = {row["query"]: {other["entry"] for other in rows if other["query"] == row["query"]} for row in rows}
    corpus = {row[name]: row[name] for row in rows for name in ("entry", "negative")}
    evaluator = evaluation.InformationRetrievalEvaluator({text: text for text in relevant}, corpus, relevant)
    theirs = evaluator(library.SentenceTransformer(encoders["t5"]))
    names = ("recall@1", "recall@10", "mrr@10", "ndcg@10")
    ours = ContrastiveTrainer(configs).evaluate()
    assert [ours[f"val/{name}"] for name in names] == pytest.approx([theirs[f"cosine_{name}"] for name in names])
    assert 0 < ours["val/recall@1"] < ours["val/recall@10"] < 1


def test_texts_with_the_same_tokens_are_not_the_same_answer(tmp_path, encoders):
    rows = [(f"What was it, then? {n}", f"It was, as ever, {n}") for n in range(12)]
    configs = config(tmp_path, encoders["bert"], max_length=4) | {"data": {"train": rows, "evaluate": {"val": rows}}}
    assert ContrastiveTrainer(configs).evaluate()["val/ndcg@10"] == 0


def test_copies_of_a_text_are_no_negatives_however_they_are_padded(tmp_path, encoders):
    rows = [("one", "same"), ("two " * 9, "same"), ("three", "same"), ("same", "a longer text than the others")]
    trainer = ContrastiveTrainer(config(tmp_path, encoders["bert"], rows, temperature=1e6))
    trainer.train()  # three anchors have one negative, and the last has none
    assert files.curve(tmp_path / "run", "train/loss")[1] == pytest.approx(0.75 * 0.693147, rel=1e-4)


def test_predictions_from_tables_and_lists(tmp_path, encoders):
    model = saved(tmp_path / "model", encoders["bert"], "mean", prompts={"query": "Q: ", "document": "D: "})
    (tmp_path / "pairs.csv").write_text('price,query\n19.90,"What, then?"\n007,Who?\n')
    (tmp_path / "queries.csv").write_text("id,query\n1,Who?\n")
    splits = {name: {"name": "table", "path": tmp_path / f"{name}.csv"} for name in ("pairs", "queries")}
    splits |= {"inputs": splits["queries"] | {"inputs": "query"}, "titles": [{"title": "Who?"}]}
    splits |= {"texts": [{"document": text} for text in TEXTS]}
    configs = config(tmp_path, model) | {"data": {"train": [{"title": "a", "body": "b"}] * 7, "predict": splits}}
    for unclear in ("Who?", {"text": "Who?"}, {"_id": "7", "heading": "Who?", "text": "She."}):
        with pytest.raises(UsageError, match="what is a query"):
            ContrastiveTrainer(configs | {"data": {"train": ROWS, "predict": [unclear]}}).write_predictions()
    written, theirs = ContrastiveTrainer(configs).write_predictions(), library.SentenceTransformer(model)
    for split, name, expected in (
        ("pairs", "anchor", theirs.encode_query(["What, then?", "Who?"])),
        ("pairs", "positive", theirs.encode_document(["19.90", "007"])),
        ("queries", "embedding", theirs.encode_query(["Who?"])),
        ("inputs", "embedding", theirs.encode_query(["Who?"])),
        ("titles", "embedding", theirs.encode_query(["Who?"])),
        ("texts", "embedding", theirs.encode_document(TEXTS)),
    ):
        found = [json.loads(line)[name] for line in written[split].read_text().splitlines()]
        torch.testing.assert_close(torch.tensor(found), torch.tensor(expected))


@pytest.mark.parametrize(
    ("kind", "lora", "flags", "options"),
    [
        ("files", None, [], {}),
        ("files", True, [], {}),
        ("chat", True, ["--merge"], {"query_prompt": "Find: "}),
        ("t5", None, [], {"pooling": "max", "max_length": 9, "similarity": "dot", "learn_temperature": True}),
    ],
)
def test_sentence_transformers_opens_the_export(tmp_path, encoders, exported, kind, lora, flags, options):
    train, export, out = exported
    if (model := encoders.get(kind)) is None:
        prompts = {"query": "Q: ", "document": "D: "}
        model = saved(tmp_path / "model", encoders["bert"], ("mean", "cls"), modules.Normalize(), prompts=prompts)
        edit(f"{model}/config_sentence_transformers.json", truncate_dim=24)
        edit(f"{model}/sentence_bert_config.json", do_lower_case=True)
        assert_embeds_alike(ContrastiveTrainer(config(tmp_path, model)), library.SentenceTransformer(model))
    trainer = train("contrastive", config(tmp_path, model, entry={"lora": lora}, **options))
    status, said = export(*flags)
    assert status == 0 and "the files for SentenceTransformer" in said, said
    assert_embeds_alike(trainer, opened := library.SentenceTransformer(str(out)))
    assert opened.similarity_fn_name == options.get("similarity", "cosine")


OWN_ENCODE = """
from samerun import register_task
from samerun.tasks.contrastive import ContrastiveTrainer

@register_task("own_pooling")
class Own(ContrastiveTrainer):
    def encode(self, inputs, column):
        return self.model(**inputs).last_hidden_state[:, 0].tanh()
"""


def test_an_export_claims_no_other_embedding_than_the_runs(tmp_path, encoders, exported, project):
    train, export, out = exported
    stages = {"batch_size": 4, "stages": [{"iters": 1}, {"iters": 1, "contrastive": {"max_length": 9}}]}
    train("contrastive", config(tmp_path, encoders["bert"], pooling="cls", max_length=5) | {"train": stages})
    assert export()[0] == 0 and library.SentenceTransformer(str(out)).max_seq_length == 9
    project.config.write_text(project.config.read_text().replace("'cls'", "'max'"))
    status, said = export("--overwrite")
    assert status == 2 and "was trained with 'cls'" in said
    train("own_pooling", config(tmp_path, encoders["bert"]), OWN_ENCODE)
    assert "has its own encode" in export("--overwrite")[1] and not (out / "modules.json").exists()


def train(configs):
    ContrastiveTrainer(configs).train()


def test_lora_with_dropout_has_the_same_bits_sharded_on_two_processes(tmp_path, encoders):
    entry = {"lora": {"lora_dropout": 0.2}, "hidden_dropout_prob": 0.2}
    for name, processes in (("one", 1), ("two", 2)):
        configs = config(tmp_path / name, encoders["bert"], entry=entry) | {"distributed": {"shard": processes > 1}}
        configs["train"] |= {"iters": 3, "bitwise": True, "precision": "bf16", "activation_checkpointing": True}
        configs["data"] |= {"evaluate": {"val": DIARY[:8]}}
        in_group(processes, train, configs)
    files.assert_same_state(tmp_path / "one/run", tmp_path / "two/run")
    assert files.summary(tmp_path / "one/run")["last"] == files.summary(tmp_path / "two/run")["last"]
