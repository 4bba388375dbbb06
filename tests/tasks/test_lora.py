"""LoRA with half precision, quantization, PiSSA and tied weights: what trains, what resumes, and what is exported."""

import pytest
import torch

from framework import UsageError
from framework.tasks.huggingface import HuggingFaceTrainer
from framework.tasks.language_model import LanguageModelTrainer
from tests.support import files, huggingface

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

IDS = torch.arange(3, 19)[None]
FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """With tied embeddings, and wide enough to be quantized."""
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=300, eos_token_id=1, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    huggingface.tokenizer().save_pretrained(folder)
    return str(folder)


def config(model, lora, iters=6, **entry):
    chat = {"name": "chat", "path": str(huggingface.DATES / "val.jsonl")}
    return {
        "model": {"name": "huggingface", "model": model, "lora": lora, **entry},
        "data": {"train": chat, "evaluate": {"val": chat}},
        "optim": {"lr": 1e-2},
        "eval": {"every": 2, "max_batches": 1, "batch_size": 2},
        "train": {"batch_size": 4, "micro_batch_size": 2, "iters": iters, "log_every": 1},
    }


def opened(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def assert_same_logits(model, trained, tolerance=1e-4):
    torch.testing.assert_close(model.eval()(IDS).logits, trained.eval()(IDS).logits, rtol=0, atol=tolerance)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_what_trains_has_float32_weights_beside_frozen_ones_in_half_precision(tmp_path, llama, precision):
    moved = []
    for entry in ({}, {"dtype": "bfloat16"}):
        configs = config(llama, {"r": 2, "modules_to_save": ["norm", "embed_tokens"]}, **entry)
        configs |= {"out_dir": tmp_path / str(len(moved)), "optim": {"lr": 2e-5}, "checkpoint": False, "eval": False}
        configs["train"]["precision"] = precision
        trainer = LanguageModelTrainer(configs)
        trainer.train()
        moved.append((trainer.model.model.model.norm.modules_to_save.default.weight.detach() - 1).abs().sum().item())
    dtypes = {(parameter.requires_grad, parameter.dtype) for parameter in trainer.model.parameters()}
    assert dtypes == {(True, torch.float32), (False, torch.bfloat16)}
    assert moved[1] == pytest.approx(moved[0], rel=0.1) and moved[0] > 0


@pytest.mark.parametrize("lora", [{"modules_to_save": ["LayerNorm"]}, {"modules_to_save": None}, {"task_type": None}])
def test_new_layers_train_whatever_else_the_config_lists(tmp_path, lora):
    model = {"name": "huggingface", "model": huggingface.saved_model(tmp_path, "bert"), "lora": lora}
    configs = {"model": model, "data": {"train": [{"input_ids": [3, 4], "label": "a"}]}, "out_dir": tmp_path / "run"}
    trainer = HuggingFaceTrainer(
        configs | {"huggingface": {"classes": ["a", "b"]}, "train": {"batch_size": 1, "iters": 1}}
    )
    trained = " ".join(name for name, parameter in trainer.model.named_parameters() if parameter.requires_grad)
    assert "pooler.dense" in trained and "classifier" in trained


@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"use_dora": True},
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "pissa_niter_2"},
        {"init_lora_weights": "olora"},
    ],
    ids=str,
)
def test_the_adapter_and_the_merged_model_are_the_trained_one(llama, exported, lora):
    train, export, out = exported
    trained = train("language_model", config(llama, {"r": 2, **lora})).model
    assert (trained.eval()(IDS).logits - opened(llama)(IDS).logits).abs().max() > 0.01
    assert export()[0] == 0
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(out), trained)
    assert peft.LoraConfig.from_pretrained(out).init_lora_weights is True  # so that any server can apply it
    assert export("--merge", "--overwrite")[0] == 0
    assert_same_logits(opened(out), trained)


def test_a_merge_into_half_precision_keeps_small_changes(llama, exported):
    train, export, out = exported
    configs = config(llama, {"r": 2, "modules_to_save": ["norm"]}, dtype="bfloat16") | {"optim": {"lr": 1e-5}}
    layer = train("language_model", configs).model.model.model.layers[0].self_attn.q_proj
    assert export()[0] == 0 and export("--merge", "--overwrite")[0] == 0
    change = opened(out).model.layers[0].self_attn.q_proj.weight - layer.base_layer.weight.float()
    torch.testing.assert_close(change, layer.get_delta_weight("default"), rtol=0.01, atol=1e-8)


CHANGED = """
import samerun
from samerun.tasks.language_model import LanguageModelTrainer

@samerun.register_task("changed")
class Changed(LanguageModelTrainer):
    def build_model(self):
        model = super().build_model()
        model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: output.flip(-1))
        return model
"""


@pytest.mark.parametrize(("lora", "flags"), [(None, []), (True, []), (True, ["--merge"])])
def test_an_export_that_would_compute_something_else_is_refused(llama, exported, lora, flags):
    train, export, out = exported
    train("changed", config(llama, lora, iters=2), CHANGED)
    status, said = export(*flags)
    assert (status, "its outputs differ from the run's" in said, list(out.iterdir())) == (2, True, [])


def test_quantized_weights_are_refused_without_an_adapter(llama):
    pytest.importorskip("bitsandbytes")
    with pytest.raises(UsageError, match="Quantized weights cannot be trained"):
        LanguageModelTrainer(config(llama, None, quantization_config=FOUR_BITS) | {"out_dir": "unused"})


@pytest.mark.parametrize("bits", [FOUR_BITS, FOUR_BITS | {"bnb_4bit_use_double_quant": True}, {"load_in_8bit": True}])
@pytest.mark.parametrize("save_frozen", [False, True])
@pytest.mark.slow
def test_a_quantized_model_resumes_and_exports(tmp_path, llama, exported, bits, save_frozen):
    pytest.importorskip("bitsandbytes")
    (train, export, out), saving = exported, {"checkpoint": {"save_frozen": save_frozen}}
    configs = config(llama, {"r": 2}, quantization_config=bits) | saving
    trained = train("language_model", dict(configs))
    for iters in (3, 6):
        again = configs | {"train": configs["train"] | {"iters": iters}, "out_dir": tmp_path / "again"}
        LanguageModelTrainer(again).train()
    files.assert_same_bits(files.load(tmp_path / "again")["model"], files.load(trained.configs["out_dir"])["model"])
    saved = files.load(tmp_path / "again")
    assert any(key.endswith(("down_proj.weight", "absmax")) for key in saved["model"]) == save_frozen
    assert "also hold these attributes" not in files.log(tmp_path / "again")

    status, said = export()
    assert status == 0 and "quantization_config" in said, said.splitlines()[-1]
    base = opened(llama, quantization_config=transformers.BitsAndBytesConfig(**bits)).train()
    assert_same_logits(peft.PeftModel.from_pretrained(base, out), trained.model, 0.02)
    assert export("--merge", "--overwrite")[0] == 0
    assert_same_logits(opened(out), trained.model, 0.02 if "load_in_8bit" in bits else 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pissa", "qlora"])
def test_a_run_goes_on_with_another_number_of_processes_and_threads(project, llama, kind):
    pytest.importorskip("bitsandbytes")
    entry = {"quantization_config": FOUR_BITS} if kind == "qlora" else {}
    configs = config(llama, {"r": 4, "init_lora_weights": "pissa" if kind == "pissa" else True}, **entry)
    project.write_config(f"trainer_configs = {configs!r}", task="language_model")
    assert project.call("--pause_at=3", env={"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"})[0] == 0
    assert (".base_layer." in " ".join(files.load(project.folder)["model"])) == (kind == "pissa")
    status, _, errors = project.call("--nproc=2", "--device=cpu", fork_ranks=True)
    assert status == 0, errors
    assert project.call("--out_dir", project.root / "whole")[0] == 0
    curves = [list(files.curve(folder, "train/loss").values()) for folder in (project.folder, project.root / "whole")]
    assert curves[0] == pytest.approx(curves[1], rel=1e-4) and len(curves[0]) == 6


@pytest.mark.parametrize(
    ("kind", "entry"),
    [
        ("roberta", {"lora": True}),
        ("bert", {"lora": {"modules_to_save": ["LayerNorm"], "target_modules": "all-linear"}}),
        ("bert", {"lora": True, "quantization_config": FOUR_BITS}),
    ],
    ids=["a head of several layers", "other modules to save", "quantized"],
)
def test_a_new_head_trains_and_is_exported(tmp_path, exported, kind, entry):
    pytest.importorskip("bitsandbytes")
    (train, export, out), base = exported, tmp_path / "base"
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.AutoModelForMaskedLM.from_config(
        transformers.AutoConfig.for_model(kind, vocab_size=20, **sizes)
    ).save_pretrained(base)
    configs = config(str(base), **entry) | {"huggingface": {"classes": ["a", "b", "c"]}}
    trained = train(
        "huggingface", configs | {"data": {"train": [{"input_ids": [3, 4], "label": "a"}] * 4}, "eval": False}
    ).model
    for flags in ([], ["--merge", "--overwrite"]):
        status, said = export(*flags)
        assert status == 0, said.splitlines()[-1]
        if not flags and "quantization_config" not in entry:
            assert_same_logits(peft.AutoPeftModelForSequenceClassification.from_pretrained(out, num_labels=3), trained)
    assert_same_logits(transformers.AutoModelForSequenceClassification.from_pretrained(out), trained)


def test_an_adapter_is_refused_if_it_needs_a_change_to_the_models_config(llama, exported):
    train, export, out = exported
    trained = train("language_model", config(llama, True, iters=2, rms_norm_eps=0.1)).model
    status, said = export()
    assert status == 2 and "The adapter alone would give another model" in said
    assert export("--merge")[0] == 0
    assert_same_logits(opened(out), trained)


@pytest.mark.parametrize("lora", [None, True])
def test_an_adapter_is_not_taken_for_a_model(tmp_path, llama, lora):
    peft.get_peft_model(opened(llama), peft.LoraConfig()).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="is an adapter, and not a whole model"):
        LanguageModelTrainer(config(str(tmp_path), lora) | {"out_dir": tmp_path / "run", "data": {"train": [[3, 4]]}})


OWN_MODEL = """
import peft, samerun, torch, transformers

@samerun.register_task("own")
class Own(samerun.Trainer):
    def build_model(self):
        return {model}

    def build_train_data(self):
        return [{sample}] * 2

    def compute_loss(self, batch):
        return self.model(batch)[0].float().square().mean()
"""
MASKED = "image_size=8, patch_size=2, hidden_size=8, num_hidden_layers=1, num_attention_heads=1"


@pytest.mark.parametrize(
    ("model", "sample"),
    [
        ("transformers.AutoModel.from_pretrained(LLAMA, use_cache=False)", "torch.arange(4)"),
        (f"transformers.ViTMAEModel(transformers.ViTMAEConfig({MASKED}))", "torch.rand(3, 8, 8)"),
        (
            "peft.get_peft_model(transformers.AutoModel.from_pretrained(LLAMA, dtype='bfloat16'), peft.LoraConfig())",
            "torch.arange(4)",
        ),
    ],
    ids=["with no head", "that draws in eval mode", "in half precision"],
)
def test_a_sound_model_that_the_user_has_built_passes_the_check(llama, exported, model, sample):
    train, export, _ = exported
    code = OWN_MODEL.format(model=model.replace("LLAMA", repr(llama)), sample=sample)
    train("own", {"train": {"batch_size": 2, "iters": 1}}, code)
    status, said = export()
    assert status == 0, said.splitlines()[-1]
