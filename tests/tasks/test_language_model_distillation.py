"""Distilling Hugging Face models: against a plain loop, on several processes, and from the command line."""

import copy
import json
import shutil
import signal

import pytest
import torch
from torch.nn import functional

from framework import UsageError
from framework.tasks.language_model import LanguageModelTrainer
from samerun.tasks.distillation import ClassifierDistillationTrainer, LanguageModelDistillationTrainer
from tests.support import files, huggingface
from tests.tasks.test_distillation import kl

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")
pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
GATED = SIZES | {"intermediate_size": 32, "num_key_value_heads": 2}
KINDS = {
    "llama": ("llama", GATED | {"tie_word_embeddings": True}),
    "gpt2": ("gpt2", SIZES | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "gemma2": ("gemma2", GATED | {"head_dim": 8, "final_logit_softcapping": 2.0}),
    "padded": ("llama", GATED | {"vocab_size": 384}),
    "narrow": ("llama", GATED | {"vocab_size": 290}),
    "mixtral": ("mixtral", GATED | {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.5}),
    "bloom": ("bloom", SIZES),
    "bert": ("bert", SIZES | {"intermediate_size": 32}),
}
ROWS = [torch.randint(3, 300, (length,), generator=torch.Generator().manual_seed(length)) for length in (4, 9, 6, 7, 3)]
CHAT = {"name": "chat", "path": str(huggingface.DATES / "val.jsonl")}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root, tokenizer, entries = tmp_path_factory.mktemp("models"), huggingface.tokenizer(), {}
    for number, (name, (kind, sizes)) in enumerate(KINDS.items()):
        common = {"vocab_size": 300, "initializer_range": 0.3, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
        torch.manual_seed(number)
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **common | sizes))
        model.save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
        entries[name] = {"name": "huggingface", "model": str(root / name)}
    return entries


def config(folder, student, teacher, data=ROWS, train=(), **changes):
    return {
        "out_dir": folder,
        "model": student,
        "distillation": {"task": "language_model", "hard_weight": 0.25},
        "language_model": {"chunk_size": 64},
        "data": {"train": data, "evaluate": {"val": data}},
        "optim": {"name": "SGD", "lr": 0.1, "weight_decay": 0.0},
        "eval": {"every": None, "batch_size": 3, "max_batches": 2},
        "train": {
            "batch_size": 5,
            "micro_batch_size": 2,
            "iters": 2,
            "log_every": 1,
            "auxiliary_models": {"teacher": teacher},
            **dict(train),
        },
    } | changes


def assert_is_plain_loop(trainer, samples, is_reverse=False, z_weight=0):
    """Each sample goes through both models by itself. It is its ids and its labels."""
    model, teacher = copy.deepcopy(trainer.model), copy.deepcopy(trainer.auxiliary_models["teacher"])
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []

    def terms():
        own, theirs = (
            torch.cat([each(ids[None]).logits[0, :-1][labels[1:] >= 0] for ids, labels in samples])
            for each in (model, teacher)
        )
        hard = functional.cross_entropy(own, torch.cat([labels[1:][labels[1:] >= 0] for _, labels in samples]))
        return hard, kl(own[:, :300], theirs[:, :300], 2, is_reverse).mean(), own.logsumexp(1).square().mean()

    for _ in range(2):
        optimizer.zero_grad()
        hard, soft, z_loss = terms()
        (loss := 0.25 * hard + 0.75 * 4 * soft + z_weight * z_loss).backward()
        optimizer.step()
        losses.append(loss.item())
    trainer.train()
    folder = trainer.configs["out_dir"]
    assert list(files.curve(folder, "train/loss").values()) == pytest.approx(losses, rel=1e-4)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)
    (hard, soft, _), last = terms(), files.summary(folder)["last"]
    assert [last["val/perplexity"], last["val/divergence"]] == pytest.approx([hard.exp().item(), soft.item()], rel=1e-3)


@pytest.mark.parametrize("is_chunked", [True, False], ids=["chunked", "whole"])
@pytest.mark.parametrize(
    ("student", "teacher", "direction"),
    [
        ("llama", "gpt2", "forward"),
        ("gpt2", "gemma2", "reverse"),
        ("gemma2", "mixtral", "forward"),
        ("llama", "padded", "reverse"),
        ("padded", "bloom", "forward"),
    ],
)
def test_training_is_a_plain_loop(tmp_path, saved, student, teacher, direction, is_chunked):
    configs = config(tmp_path, saved[student], saved[teacher])
    configs["distillation"]["divergence"], configs["language_model"]["chunked_loss"] = direction, is_chunked
    assert_is_plain_loop(
        LanguageModelDistillationTrainer(configs), [(ids, ids) for ids in ROWS], direction == "reverse"
    )
    assert ("in chunks of 64" in files.log(tmp_path)) == is_chunked


def test_compiled_and_with_activation_checkpointing(tmp_path, saved):
    rows = list(torch.randint(3, 300, (4, 6), generator=torch.Generator().manual_seed(0)))
    for name, train in [
        ("plain", {}),
        ("compiled", {"compile": {"backend": "eager"}, "activation_checkpointing": True}),
    ]:
        configs = config(tmp_path / name, saved["llama"], saved["padded"], rows, {"batch_size": 4, **train})
        LanguageModelDistillationTrainer(configs).train()
    torch.testing.assert_close(*(files.load(tmp_path / name)["model"] for name in ("plain", "compiled")))


def test_packed_chats_with_lora_and_a_z_loss(tmp_path, saved):
    rows = (huggingface.DATES / "val.jsonl").read_text().splitlines()[:5]
    chat = {"name": "chat", "path": huggingface.write_rows(tmp_path / "rows.jsonl", map(json.loads, rows))}
    student, options = saved["llama"] | {"lora": {"r": 2}}, {"language_model": {"chunk_size": 64, "z_loss": 0.01}}
    alone = LanguageModelDistillationTrainer(config(tmp_path / "alone", student, saved["gpt2"], chat)).train_data
    samples = [(alone[number]["input_ids"], alone[number]["labels"]) for number in range(5)]
    packs = chat | {"pack": True, "max_length": 3 * max(len(ids) for ids, _ in samples)}
    configs = config(
        tmp_path / "run", student, saved["gpt2"], packs, {"batch_size": 2, "micro_batch_size": 1}, **options
    )
    trainer = LanguageModelDistillationTrainer(configs)
    assert len(trainer.train_data) == 2
    assert_is_plain_loop(trainer, samples, z_weight=0.01)


def test_a_mixture_of_experts_keeps_its_whole_term_for_balance(tmp_path, saved):
    rows = torch.randint(3, 300, (5, 8), generator=torch.Generator().manual_seed(0))
    train = {"micro_batch_size": 5, "iters": 1}
    trainer = LanguageModelDistillationTrainer(config(tmp_path, saved["mixtral"], saved["llama"], list(rows), train))
    outputs, taught = trainer.model(rows, labels=rows), trainer.auxiliary_models["teacher"](rows).logits
    trainer.train()
    soft, balance = kl(outputs.logits, taught, 2)[:, :-1].mean(), 0.5 * outputs.aux_loss
    expected = 0.25 * (outputs.loss - balance) + 3 * soft + balance
    assert files.curve(tmp_path, "train/loss")[1] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_teacher_in_half_precision(tmp_path, saved, precision):
    losses = []
    for name, teacher, train in [("full", {}, {}), ("half", {"dtype": "bfloat16"}, {"precision": precision})]:
        LanguageModelDistillationTrainer(
            config(tmp_path / name, saved["llama"], saved["gpt2"] | teacher, train=train)
        ).train()
        losses.append(list(files.curve(tmp_path / name, "train/loss").values()))
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.02)


def test_teachers_that_cannot_teach_are_refused(tmp_path, saved):
    swapped = shutil.copytree(saved["gpt2"]["model"], tmp_path / "swapped")
    content = json.loads((swapped / "tokenizer.json").read_text())
    tokens = content["model"]["vocab"]
    tokens["a"], tokens["b"] = tokens["b"], tokens["a"]
    (swapped / "tokenizer.json").write_text(json.dumps(content))
    bare = shutil.copytree(saved["padded"]["model"], tmp_path / "bare", ignore=shutil.ignore_patterns("*token*"))
    for teacher, message in [
        ({"name": "huggingface", "model": swapped}, f"id {tokens['b']} is 'a' to the student and 'b' to the teacher"),
        (saved["narrow"], "the teacher for 290. Each needs one for all 300"),
        ({"name": "huggingface", "model": bare}, 'name the same "tokenizer"'),
        ({"name": "huggingface", "architecture": saved["gpt2"]["model"]}, "random weights"),
        (saved["bert"], "teacher: The model sees the tokens"),
        (saved["bloom"], "teacher: The model lets a document see"),
    ]:
        with pytest.raises(UsageError, match=message):
            LanguageModelDistillationTrainer(config(tmp_path / "run", saved["llama"], teacher, CHAT | {"pack": True}))
    named = {"name": "huggingface", "model": bare, "tokenizer": saved["llama"]["model"]}
    LanguageModelDistillationTrainer(config(tmp_path / "run", saved["llama"], named))


def test_a_teacher_from_an_earlier_run_has_the_vocabulary_of_that_run(tmp_path, saved):
    text = {"name": "documents", "path": huggingface.write_rows(tmp_path / "text.jsonl", [{"text": "ab c" * 9}] * 9)}
    new = {"name": "huggingface", "architecture": "llama", **GATED, "vocab_size": 300, "tokenizer": "bytes"}
    first = config(tmp_path / "big", new, None, text | {"length": 16})
    del first["distillation"]
    LanguageModelTrainer(first).train()
    teacher = new | {"pretrained": tmp_path / "big"}
    LanguageModelDistillationTrainer(config(tmp_path / "small", new, teacher, text | {"length": 16})).train()
    split_otherwise = teacher | {"num_attention_heads": 4, "num_key_value_heads": 4}
    with pytest.raises(UsageError, match="num_attention_heads = 4, and its run was trained with 2"):
        LanguageModelDistillationTrainer(config(tmp_path / "other", new, split_otherwise))
    LanguageModelDistillationTrainer(config(tmp_path / "other", new, teacher | {"dtype": "bfloat16"}))
    with pytest.raises(UsageError, match="trained with another tokenizer"):
        LanguageModelDistillationTrainer(config(tmp_path / "other", saved["llama"], {"name": "huggingface", **teacher}))


def test_a_hugging_face_classifier_as_the_teacher(tmp_path):
    sizes = SIZES | {"intermediate_size": 8, "image_size": 8, "patch_size": 4}
    vision = transformers.ViTConfig(**sizes, id2label={0: "Cat", 1: "Dog"})
    transformers.ViTForImageClassification(vision).save_pretrained(tmp_path / "whole")
    transformers.ViTModel(vision).save_pretrained(tmp_path / "body")

    def trainer(saved_as, classes):
        data = torch.utils.data.TensorDataset(torch.randn(6, 3, 8, 8), torch.arange(6) % 2)
        data.classes = classes
        teacher = {"name": "huggingface", "model": tmp_path / saved_as, "auto_class": "AutoModelForImageClassification"}
        student = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2))
        configs = config(tmp_path / "run", student, teacher, data, distillation={})
        del configs["language_model"]
        return ClassifierDistillationTrainer(configs)

    with pytest.raises(UsageError, match="Class 0 is 'dog' in the data, and 'Cat' to the teacher"):
        trainer("whole", ["dog", "cat"])
    with pytest.raises(UsageError, match=r"random weights: classifier\.weight\."):
        trainer("body", ["cat", "dog"])
    trainer("whole", ["cat", "dog"]).train()


KILLED = """
    import os, samerun, torch
    from torch import nn

    class Kill(samerun.Callback):
        def after_step(self, trainer):
            if str(trainer.num_iterations) == os.environ.get("KILL_AT"):
                os.kill(os.getpid(), 9)

    def network(width=8, seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(5, width), nn.Dropout(), nn.Linear(width, width), nn.Linear(width, 4))

    def points():
        return torch.utils.data.TensorDataset(torch.randn(20, 5), torch.arange(20) % 4)

    trainer_configs = {configs!r}
    trainer_configs["train"]["callbacks"] = [Kill]
"""


def launched(project, configs):
    del configs["out_dir"]
    text = KILLED.format(configs=configs)
    for name in ("network", "points"):
        text = text.replace(repr(name), name)
    project.write_config(text, task="distillation")


@pytest.mark.parametrize("task", ["classification", "language_model"])
def test_the_same_bits_on_any_processes_sharded_or_not_and_across_a_kill(project, saved, task):
    train = {"bitwise": True, "batch_size": 8, "iters": 6}
    common = {"optim": {"lr": 0.01}, "checkpoint": {"every": 2}}
    if task == "language_model":
        configs = config(None, saved["llama"], saved["padded"], CHAT, train, **common)
    else:
        teacher = {"name": "network", "width": 16, "seed": 1}
        configs = config(None, {"name": "network"}, teacher, {"name": "points"}, train, **common)
        configs |= {"distillation": {"task": task}, "classification": {"mixup": 0.8}}
        del configs["language_model"]
    launched(project, configs)

    def launch(folder, processes, shard, *flags, **env):
        flags += (f"--out_dir={folder}", f"--nproc={processes}", f"--set=distributed.shard={shard}")
        return project.call(*flags, env=env, fork_ranks=True)

    status, _, error = launch("unbroken", 1, False)
    assert status == 0, error
    for processes, shard, flags, moment in [(3, True, [], "3"), (2, False, ["--trainer_mode=train_resume"], "5")]:
        status, _, error = launch("broken", processes, shard, *flags, KILL_AT=moment)
        assert status == 128 + signal.SIGKILL, error
    status, _, error = launch("broken", 2, True, "--trainer_mode=train_resume")
    assert status == 0, error
    files.assert_same_run(project.root / "broken", project.root / "unbroken")


def test_stages_and_then_predict_and_export_once_the_teacher_is_gone(project, saved, tmp_path):
    folder = shutil.copytree(saved["gpt2"]["model"], tmp_path / "teacher")
    alone = {"iters": 2, "distillation": {"hard_weight": 1}, "train": {"auxiliary_models": {"teacher": None}}}
    stages = [{"iters": 1}, {"iters": 1, "distillation": {"temperature": 1}}, alone]
    teacher = {"name": "huggingface", "model": str(folder)}
    configs = config(None, saved["llama"] | {"lora": True}, teacher, CHAT, {"stages": stages}, checkpoint={"keep": 9})
    del configs["train"]["iters"]
    configs["eval"]["generate"] = {"max_new_tokens": 2}
    launched(project, configs)
    status, _, error = project.call()
    assert status == 0, error
    soft, divergence = (files.curve(project.folder, f"train/{name}") for name in ("soft", "divergence"))
    assert soft == pytest.approx({1: 0.75 * 4 * divergence[1], 2: 0.75 * divergence[2]})
    shutil.rmtree(folder)
    taught = next(project.folder.glob("*iter[[]2]*"))
    status, _, error = project.call("--trainer_mode=predict", f"--eval_path={taught}")
    assert status == 0, error
    assert "text" in json.loads(next(project.folder.rglob("val.jsonl")).read_text().splitlines()[0])
    status, _, error = project.command("export", taught, "--format=huggingface", "--merge", "--output=out")
    assert status == 0, error
    assert transformers.AutoModelForCausalLM.from_pretrained(project.root / "out").config.model_type == "llama"
    assert transformers.AutoTokenizer.from_pretrained(project.root / "out").chat_template == huggingface.CHATML
