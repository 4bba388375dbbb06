"""Fine-tuning Hugging Face models from a config, held against what their own libraries give."""

import json
from pathlib import Path

import pytest
import torch

from framework import UsageError
from framework.tasks.huggingface import HuggingFaceTrainer
from framework.tasks.language_model import LanguageModelTrainer
from tests.support import files, huggingface
from tests.support.huggingface import DATES, losses_of_its_own_trainer, optim_like_its_own_trainer, write_rows

CHAT = {"name": "chat", "path": str(DATES / "val.jsonl")}
ROWS = [json.loads(line) for line in (DATES / "val.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {kind: huggingface.saved_model(folder, kind) for kind in ("llama", "bert", "t5", "bloom")}


def config(folder, model, data, **more):
    return {
        "out_dir": str(folder / "run"),
        "model": {"name": "huggingface", **model},
        "data": {"train": data, "evaluate": {"val": data}},
        "optim": optim_like_its_own_trainer(0.01),
        "train": {"batch_size": 6, "micro_batch_size": 2, "iters": 4, "log_every": 1},
        "eval": {"batch_size": 16, "generate": {"max_new_tokens": 3}},
        **more,
    }


def train_and_note(trainer_class, configs):
    """Returns the trainer, and the indices of each step's micro-batches."""
    steps = {}

    class Noting(trainer_class):
        def compute_loss(self, batch):
            if self.model.training:
                steps.setdefault(self.num_iterations, []).append(self.batch_indices)
            return super().compute_loss(batch)

    (trainer := Noting(configs)).train()
    return trainer, list(steps.values())


def losses(trainer):
    return pytest.approx(list(files.curve(trainer.configs["out_dir"], "train/loss").values()), rel=1e-4)


def predictions(trainer):
    return files.rows((file := trainer.write_predictions()["val"]).parent, file.name)


@pytest.mark.parametrize("lora", [None, {"r": 2, "target_modules": "all-linear"}])
def test_chat_losses_are_those_of_the_hugging_face_trainer(tmp_path, models, lora):
    import transformers

    pytest.importorskip("peft")
    configs = config(tmp_path, {"model": models["llama"], "lora": lora}, CHAT)
    trainer, steps = train_and_note(LanguageModelTrainer, configs)
    pad = transformers.DataCollatorForSeq2Seq(trainer.tokenizer)
    samples = [{key: value.tolist() for key, value in trainer.train_data[n].items()} for n in range(len(ROWS))]
    batches = [[dict(pad([samples[n] for n in indices])) for indices in step] for step in steps]
    fresh = LanguageModelTrainer(configs).model
    assert losses_of_its_own_trainer(fresh, batches, tmp_path, 0.01) == losses(trainer)
    saved = files.load(tmp_path / "run")["model"]
    assert all(".lora_" in name for name in saved) == bool(lora) and len(saved) > 20


def test_packed_conversations_score_as_they_do_apart(tmp_path, models):
    apart, packed = (
        LanguageModelTrainer(config(tmp_path, {"model": models["llama"]}, CHAT | options))
        for options in ({}, {"pack": True, "max_length": 200})
    )
    for trainer in (apart, packed):
        with torch.no_grad():
            for parameter in trainer.model.model.layers.parameters():
                parameter.mul_(20)  # so that attention matters
    assert len(packed.train_data) < len(apart.train_data) / 2
    assert packed.evaluate()["val/loss"] == pytest.approx(apart.evaluate()["val/loss"], rel=1e-6)
    with pytest.raises(UsageError, match="see those before it in its pack"):
        LanguageModelTrainer(config(tmp_path, {"model": models["bloom"]}, CHAT | {"pack": True}))


def test_a_chat_model_answers_as_it_does_for_each_prompt_alone(tmp_path, models):
    prompts = write_rows(tmp_path / "new.jsonl", [{"prompt": row["prompt"]} for row in ROWS[:4]] + ROWS[4:6])
    configs = config(tmp_path, {"model": models["llama"]}, CHAT)
    configs["data"]["predict"] = {"val": {"name": "chat", "path": prompts, "pack": True}}
    (trainer := LanguageModelTrainer(configs)).train()
    rows, tokenizer = predictions(trainer), trainer.tokenizer
    assert [row["loss"] is None for row in rows] == [True] * 4 + [False] * 2 and rows[5]["file"] == "new.jsonl:6"
    for row, given in zip(rows, ROWS, strict=False):
        talk = [{"role": "user", "content": given["prompt"]}]
        inputs = tokenizer.apply_chat_template(talk, add_generation_prompt=True, return_dict=True, return_tensors="pt")
        answer = trainer.model.eval().generate(inputs["input_ids"], max_new_tokens=3)[0, inputs["input_ids"].shape[1] :]
        assert row["text"] == tokenizer.decode(answer, skip_special_tokens=True)


@pytest.fixture
def reviews(tmp_path):
    pytest.importorskip("datasets")
    rows = [{"text": row["prompt"], "kind": "bill" if "invoice" in row["prompt"] else "other"} for row in ROWS]
    options = {"inputs": "text", "targets": "kind", "classes": ["other", "bill"]}
    return {"name": "table", "path": write_rows(tmp_path / "rows.jsonl", rows)}, options, rows


def test_sequence_classification(tmp_path, models, reviews):
    data, options, rows = reviews
    configs = config(tmp_path, {"model": models["bert"]}, data, huggingface=options)
    trainer, steps = train_and_note(HuggingFaceTrainer, configs)
    labels = torch.tensor([row["kind"] == "bill" for row in rows]).long()

    def batch(indices):
        texts = [rows[n]["text"] for n in indices]
        return {**trainer.tokenizer(texts, padding=True, return_tensors="pt"), "labels": labels[indices]}

    batches = [[batch(sum(step, []))] for step in steps]  # noqa: RUF017  # it would add up BERT's micro-batches' means
    fresh = HuggingFaceTrainer(configs).model
    assert losses_of_its_own_trainer(fresh, batches, tmp_path, 0.01) == losses(trainer)
    expected, found = trainer.model.eval()(**batch(list(range(len(rows))))).logits.softmax(1), predictions(trainer)
    assert [row["probabilities"]["bill"] for row in found] == pytest.approx(expected[:, 1].tolist(), abs=1e-6)
    right = [row["class"] == given["kind"] for row, given in zip(found, rows, strict=True)]
    assert files.summary(tmp_path / "run")["last"]["val/accuracy"] == sum(right) / len(rows)
    with pytest.raises(UsageError, match=r"target 'bill', which is no class\. Did you mean 'bills'"):
        HuggingFaceTrainer(configs | {"huggingface": options | {"classes": ["other", "bills"]}}).evaluate()


def test_sequence_to_sequence_is_scored_over_the_whole_split(tmp_path, models):
    import torchmetrics

    pytest.importorskip("datasets")
    options = {"inputs": "prompt", "targets": "completion", "metrics": ["exact_match", "chrf", "wer"]}
    configs = config(tmp_path, {"model": models["t5"]}, CHAT | {"name": "table"}, huggingface=options)
    configs["train"]["iters"], configs["optim"]["lr"] = 12, 0.05
    trainer, steps = train_and_note(HuggingFaceTrainer, configs)

    def batch(indices):
        prompts, targets = ([ROWS[n][key] for n in indices] for key in ("prompt", "completion"))
        found = trainer.tokenizer(prompts, text_target=targets, padding=True, return_tensors="pt")
        labels = found["labels"].where(found["labels"] > 0, -100)
        return {"input_ids": found["input_ids"], "attention_mask": found["attention_mask"], "labels": labels}

    fresh, ours = HuggingFaceTrainer(configs).model, files.curve(tmp_path / "run", "train/loss")
    joined = [[batch(sum(step, []))] for step in steps[:3]]  # noqa: RUF017  # it would take a mean of the means
    assert losses_of_its_own_trainer(fresh, joined, tmp_path, 0.05) == pytest.approx([*ours.values()][:3], rel=1e-4)
    texts, last = [row["text"] for row in predictions(trainer)], files.summary(tmp_path / "run")["last"]
    chrf = torchmetrics.functional.text.chrf_score(texts, [[row["completion"]] for row in ROWS])
    assert last["val/chrf"] == pytest.approx(chrf.item()) and chrf > 0
    assert last["val/wer"] == 1 and last["val/exact_match"] == 0


def test_texts_that_look_like_numbers_stay_as_they_are_written(tmp_path, models):
    pytest.importorskip("pyarrow")
    (tmp_path / "rows.csv").write_text("asked,price\n+4915,19.99\n1,1234567.89\n2,5\n")
    data, options = {"name": "table", "path": str(tmp_path / "rows.csv")}, {"inputs": "asked", "targets": "price"}
    trainer = HuggingFaceTrainer(config(tmp_path, {"model": models["t5"]}, data, huggingface=options))
    batch = trainer.collate(list(trainer.train_data))
    assert batch["references"] == ["19.99", "1234567.89", "5"]
    assert trainer.tokenizer.batch_decode(batch["input_ids"], skip_special_tokens=True) == ["+4915", "1", "2"]


@pytest.mark.parametrize(("classes", "labels"), [(["true", "false"], [0, 1]), (["no", "yes"], [1, 0])])
def test_a_truth_value_is_the_class_of_its_name(tmp_path, models, classes, labels):
    rows, options = (
        [{"text": "a", "label": True}, {"text": "b", "label": False}],
        {"inputs": "text", "classes": classes},
    )
    trainer = HuggingFaceTrainer(config(tmp_path, {"model": models["bert"]}, rows, huggingface=options))
    assert trainer.collate(rows)["labels"].tolist() == labels


@pytest.mark.parametrize("lora", [None, True])
def test_a_pretrained_head_keeps_its_classes_in_any_order(tmp_path, models, lora):
    import transformers

    pytest.importorskip("peft")
    names = {0: "SAD", 1: "CALM", 2: "GLAD"}
    tuned = transformers.AutoModelForSequenceClassification.from_pretrained(models["bert"], id2label=names)
    tuned.save_pretrained(tmp_path / "tuned")
    model, options = {"model": str(tmp_path / "tuned"), "lora": lora}, {"classes": ["glad", "sad", "calm"]}
    trainer = HuggingFaceTrainer(config(tmp_path, model, [{"input_ids": [3], "label": 0}], huggingface=options))
    torch.testing.assert_close(trainer.model.eval()(IDS).logits, tuned(IDS).logits[:, [2, 0, 1]], rtol=0, atol=1e-7)


def test_an_exported_decoder_classifies_a_padded_batch_as_it_does_each_text(tmp_path, models, exported):
    import transformers

    (train, export, out), rows = (
        exported,
        [{"text": "We met.", "label": "a"}, {"text": "We met on Monday.", "label": "b"}],
    )
    model, options = {"model": models["llama"], "pad_token_id": 2}, {"inputs": "text", "classes": ["a", "b"]}
    train("huggingface", config(tmp_path, model, rows, huggingface=options))
    assert export()[0] == 0
    classify, texts = transformers.pipeline("text-classification", str(out)), [row["text"] for row in rows]
    assert classify(texts, batch_size=2)[0]["score"] == pytest.approx(classify(texts[0])[0]["score"], abs=1e-6)


def test_several_classes_for_a_sample_must_be_declared(tmp_path, models):
    rows = [{"text": "We met.", "labels": [1, 0, 1]}, {"text": "due", "labels": ["b"]}] * 3
    options, model = {"inputs": "text", "classes": ["a", "b", "c"]}, {"model": models["bert"]}
    with pytest.raises(UsageError, match=r"set model\.problem_type"):
        HuggingFaceTrainer(config(tmp_path, model, rows, huggingface=options)).evaluate()
    configs = config(tmp_path, model | {"problem_type": "multi_label_classification"}, rows, huggingface=options)
    configs["train"] |= {"iters": 40, "micro_batch_size": 6}
    (trainer := HuggingFaceTrainer(configs | {"checkpoint": False, "eval": False})).train()
    assert [row["classes"] for row in predictions(trainer)] == [["a", "c"], ["b"]] * 3


def test_words_get_their_classes_at_their_first_tokens(tmp_path, models):
    rows = [{"words": ["Zoe", "met", "Xi"], "tags": ["name", "O", "name"]}, {"words": ["on"], "tags": [0]}] * 3
    options = {"inputs": "words", "targets": "tags", "classes": ["O", "name"]}
    model = {"model": models["bert"], "auto_class": "AutoModelForTokenClassification"}
    configs = config(tmp_path, model, rows, huggingface=options, checkpoint=False, eval=False)
    configs["train"] |= {"iters": 20, "micro_batch_size": 6}
    (trainer := HuggingFaceTrainer(configs)).train()
    batch = trainer.collate(rows[:1])
    assert trainer.tokenizer.decode(batch["input_ids"][0]) == " Zoe met Xi"
    assert batch["labels"][0, :5].tolist() == [1, -100, -100, -100, 0]
    assert [row["classes"] for row in predictions(trainer)] == [["name", "O", "name"], ["O"]] * 3


def test_classes_give_a_model_of_images_its_own_kind_of_head(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.ViTModel(transformers.ViTConfig(image_size=8, patch_size=4, **sizes)).save_pretrained(
        tmp_path / "in/vit"
    )
    rows, model = (
        [{"pixel_values": torch.rand(3, 8, 8), "label": "b"}],
        {"model": str(tmp_path / "in"), "subfolder": "vit"},
    )
    trainer = HuggingFaceTrainer(config(tmp_path, model, rows, huggingface={"classes": ["a", "b"]}))
    assert predictions(trainer)[0]["probabilities"].keys() == {"a", "b"}


def test_a_prompt_loses_its_start_only_if_it_must_and_never_unsaid(tmp_path, models, caplog):
    model = {"model": str(Path(models["llama"]).parent), "subfolder": "llama", "max_position_embeddings": 16}
    configs = config(
        tmp_path, model, [list(range(3, 9)), list(range(3, 40))], eval={"generate": {"min_new_tokens": 64}}
    )
    trainer, seen = LanguageModelTrainer(configs), []
    trainer.model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].tolist()))
    assert [row["loss"] is None for row in predictions(trainer)] == [False, True] and "16 positions" in caplog.text
    assert [ids for ids in seen[1:] if len(ids[0]) > 1] == [[list(range(3, 9))], [list(range(32, 40))]]
    assert len(seen) == 1 + 10 + 8


def test_a_loss_of_the_users_own_must_declare_that_it_keeps_packs_apart(tmp_path, models):
    configs = config(tmp_path, {"model": models["llama"]}, CHAT | {"pack": True})
    with pytest.raises(UsageError, match="passes_positions = True"):
        train_and_note(LanguageModelTrainer, configs)


def test_a_collator_of_transformers(tmp_path, models, reviews):
    options = {"inputs": "text", "collator": {"name": "transformers.DataCollatorForLanguageModeling"}}
    configs = config(tmp_path, {"model": models["llama"]}, reviews[0], huggingface=options)
    plain = HuggingFaceTrainer(configs | {"huggingface": {"inputs": "text"}}).evaluate()
    options["collator"]["mlm"] = False
    assert HuggingFaceTrainer(configs).evaluate() == plain


OWN = """
import samerun, torch, transformers
from samerun.tasks.language_model import LanguageModelTrainer

class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = transformers.AutoModelForCausalLM.from_pretrained({model!r})
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, ids):
        return self.inner(ids).logits * self.scale

@samerun.register_task("own")
class Own(LanguageModelTrainer):
    def build_model(self):
        return Scaled()
"""


IDS = torch.arange(3, 12)[None]


def test_an_adapter_opens_in_peft_and_merged_in_transformers(tmp_path, models, reviews, exported):
    import transformers

    peft, (train, export, out) = pytest.importorskip("peft"), exported
    trainer = train(
        "huggingface", config(tmp_path, {"model": models["bert"], "lora": True}, reviews[0], huggingface=reviews[1])
    )
    expected, opens = trainer.model.eval()(IDS).logits, transformers.AutoModelForSequenceClassification.from_pretrained
    (tmp_path / "rows.jsonl").unlink()
    assert export()[0] == 0  # the pooler is not in BERT's files either, and has come along
    torch.testing.assert_close(peft.PeftModel.from_pretrained(opens(models["bert"]), out)(IDS).logits, expected)
    assert "exists already" in export("--merge")[1]
    assert export("--merge", "--overwrite")[0] == 0 and not (out / "adapter_config.json").exists()
    torch.testing.assert_close(opens(out)(IDS).logits, expected)
    assert transformers.pipeline("text-classification", str(out))("We met.")[0]["label"] in ("other", "bill")


def test_the_template_of_training_goes_with_the_model_when_the_data_is_gone(tmp_path, models, exported):
    import transformers

    (train, export, out), rows = exported, write_rows(tmp_path / "rows.jsonl", ROWS[:6])
    configs = config(tmp_path, {"model": models["llama"]}, {"name": "chat", "path": rows})
    configs["data"]["train"] = {
        "name": "subset",
        "dataset": CHAT | {"path": rows, "template": "Hi" + huggingface.CHATML},
    }
    configs["eval"]["generate"]["stop_strings"] = ["1"]
    trainer = train("language_model", configs)
    assert trainer.eval_data["val"].tokenizer.chat_template.startswith("Hi") and len(predictions(trainer)) == 6
    Path(rows).unlink()
    assert export()[0] == 0 and transformers.AutoTokenizer.from_pretrained(out).chat_template.startswith("Hi")


ALTERED = """
import samerun
from samerun.tasks.language_model import LanguageModelTrainer

@samerun.register_task("altered")
class Altered(LanguageModelTrainer):
    def build_model(self):
        model = super().build_model()
        model.model.model.norm.weight.data += 1
        model.model.model.norm.requires_grad_({trains})
        return model
"""


def test_an_adapter_that_is_not_the_whole_change_is_refused(tmp_path, models, exported):
    pytest.importorskip("peft")
    train, export, out = exported
    train("altered", config(tmp_path, {"model": models["llama"], "lora": True}, CHAT), ALTERED.format(trains=False))
    status, said = export()
    assert (status, "model.norm.weight. Use --merge" in said, list(out.iterdir())) == (2, True, [])


def test_a_layer_that_the_user_thaws_goes_into_the_adapter(tmp_path, models, exported):
    peft, (train, export, out) = pytest.importorskip("peft"), exported
    configs = config(tmp_path, {"model": models["llama"], "lora": True}, CHAT)
    trained = train("altered", configs, ALTERED.format(trains=True)).model.eval()
    assert export()[0] == 0
    torch.testing.assert_close(peft.AutoPeftModelForCausalLM.from_pretrained(out)(IDS).logits, trained(IDS).logits)


def test_a_trainer_of_the_users_own_exports_the_weights_that_it_evaluated(tmp_path, models, exported):
    import transformers

    train, export, out = exported
    configs = config(tmp_path, {}, CHAT | {"tokenizer": models["llama"], "template": "Hi" + huggingface.CHATML}, ema={})
    trainer = train("own", configs | {"model": None}, OWN.format(model=models["llama"]))
    assert "scale. To leave them out, give --module inner" in export()[1]
    assert export("--module=inner")[0] == 0
    opened, saved = transformers.AutoModelForCausalLM.from_pretrained(out), files.load(trainer.configs["out_dir"])
    assert torch.equal(opened.model.norm.weight, saved["ema"]["inner.model.norm.weight"]) and opened.config.use_cache
    assert not torch.equal(opened.model.norm.weight, saved["model"]["inner.model.norm.weight"])
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template.startswith("Hi")
