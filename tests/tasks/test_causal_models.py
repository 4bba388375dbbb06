"""Hugging Face's causal models: packed samples, mixtures of experts, and where generation ends."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from framework import UsageError
from framework.huggingface.generating import continuations
from framework.tasks.huggingface import HuggingFaceTrainer
from framework.tasks.language_model import LanguageModelTrainer
from tests.support import files, huggingface
from tests.support.huggingface import says, write_rows

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 300, "initializer_range": 0.3}
EXPERTS = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
DOCUMENTS = [[5, 6, 7, 8], [9, 10, 11], [12, 13, 14, 15, 16], [17, 18]]


def saved(folder, kind="llama", tokenizer=None, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    (model := transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder / kind)
    (tokenizer or huggingface.tokenizer()).save_pretrained(folder / kind)
    return model, {"name": "huggingface", "model": str(folder / kind)}


def config(folder, entry, samples, **train):
    data = {"train": samples, "evaluate": {"val": samples}}
    return {
        "out_dir": str(folder / "run"),
        "model": entry,
        "data": data,
        "train": {"batch_size": 2, "iters": 1, **train},
    }


def pack(documents):
    flat = transformers.DataCollatorWithFlattening()([{"input_ids": ids} for ids in documents])
    return {key: value[0] for key, value in flat.items()}


def loss_apart(model):
    sums = [model(ids := torch.tensor([d]), labels=ids).loss.item() * (len(d) - 1) for d in DOCUMENTS]
    return sum(sums) / sum(len(ids) - 1 for ids in DOCUMENTS)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter([pack(DOCUMENTS[:3]), pack(DOCUMENTS[3:])])


@pytest.mark.parametrize("task", [LanguageModelTrainer, HuggingFaceTrainer])
@pytest.mark.parametrize("form", ["labels", "no labels", "stream"])
def test_the_positions_of_a_sample_keep_its_documents_apart(tmp_path, task, form):
    model, entry = saved(tmp_path)
    samples = [{key: v for key, v in sample.items() if (key, form) != ("labels", "no labels")} for sample in Stream()]
    trainer = task(config(tmp_path, entry, {"name": Stream} if form == "stream" else samples))
    assert trainer.evaluate()["val/loss"] == pytest.approx(loss_apart(model), rel=1e-5)


def test_the_masks_and_lengths_of_a_dataset_that_trl_has_prepared(tmp_path):
    model, entry = saved(tmp_path)
    ids, lengths = [token for document in DOCUMENTS for token in document], list(map(len, DOCUMENTS))
    trainer = LanguageModelTrainer(config(tmp_path, entry, [{"input_ids": ids, "seq_lengths": lengths}]))
    assert trainer.evaluate()["val/loss"] == pytest.approx(loss_apart(model), rel=1e-5)
    _, targets = trainer.collate([{"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1]}])
    assert targets.tolist() == [[-100, 7, 8]]
    with pytest.raises(UsageError, match="the token 300, and the model has only 300"):
        trainer.collate([[5, 300]])


def test_a_mixture_with_a_balancing_loss_generates(tmp_path):
    model, entry = saved(tmp_path, "mixtral", **EXPERTS)
    trainer = LanguageModelTrainer(config(tmp_path, entry, DOCUMENTS) | {"eval": {"generate": {"max_new_tokens": 3}}})
    file, model.config.output_router_logits = trainer.write_predictions()["val"], False
    expected = model.generate(torch.tensor(DOCUMENTS[:1]), max_new_tokens=3)[0, 4:]
    assert files.rows(file.parent, file.name)[0]["text"] == trainer.tokenizer.decode(expected)
    assert trainer.model.config.output_router_logits


def test_positions_that_a_model_cannot_take_are_refused_unless_they_only_count_up(tmp_path):
    entry = {"name": "huggingface", "model": huggingface.saved_model(tmp_path, "bloom")}
    assert LanguageModelTrainer(config(tmp_path, entry, [pack([ids]) for ids in DOCUMENTS])).evaluate()["val/loss"] > 0
    with pytest.raises(UsageError, match=r"position_ids that cannot be honoured\. The model takes none"):
        LanguageModelTrainer(config(tmp_path, entry, list(Stream()))).evaluate()


class Unread(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        pytest.fail("a file that this opens would be shared by the loader's workers")


def test_no_sample_is_read_to_find_out_whether_it_has_positions(tmp_path):
    trainer = LanguageModelTrainer(config(tmp_path, saved(tmp_path)[1], {"name": Unread}))
    assert trainer.collate([pack(DOCUMENTS[:2])])[2].tolist() == [[0, 1, 2, 3, 0, 1]]


def test_flash_attention_gets_packs_in_the_one_row_in_which_it_finds_them(tmp_path):
    """Its kernels need a GPU. This attention decides as transformers does for them, and computes plainly."""
    from transformers.modeling_flash_attention_utils import _is_packed_sequence

    def attention(module, query, key, value, mask, position_ids=None, **options):
        document = (position_ids == 0).cumsum(-1) * bool(_is_packed_sequence(position_ids, len(query)))
        allowed = (document[:, :, None] == document[:, None]).tril()[:, None]
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, allowed).transpose(1, 2), None

    class WithFlash(LanguageModelTrainer):
        def build_model(self):
            model = super().build_model()
            model.config._attn_implementation_internal = "like_flash"
            return model

    transformers.AttentionInterface.register("like_flash", attention)
    model, entry = saved(tmp_path)
    loss = WithFlash(config(tmp_path, entry, [pack(DOCUMENTS[:2]), pack(DOCUMENTS[2:])])).evaluate()["val/loss"]
    assert loss == pytest.approx(loss_apart(model), rel=1e-5)


def test_the_balancing_loss_leaves_out_padding_and_the_perplexity_leaves_out_the_balancing_loss(tmp_path):
    model, entry = saved(tmp_path, "mixtral", **EXPERTS)
    metrics = LanguageModelTrainer(config(tmp_path, entry, list(Stream()))).evaluate()
    own = model(**{key: value[None] for key, value in pack(DOCUMENTS).items()}, use_cache=False)
    assert metrics["val/loss"] == pytest.approx(own.loss.item(), rel=1e-5)
    assert metrics["val/auxiliary_loss"] == pytest.approx(own.aux_loss.item(), rel=1e-5)
    assert metrics["val/perplexity"] == pytest.approx(math.exp(own.loss.item() - own.aux_loss.item()), rel=1e-4)


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket.__name__ == "_grouped_mm":
            self.dtypes.append(args[1].dtype)
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_experts_compute_in_the_precision_of_the_run(tmp_path, precision, dtype):
    model, entry = saved(tmp_path, "mixtral", **EXPERTS)
    trainer = LanguageModelTrainer(config(tmp_path, entry, DOCUMENTS, precision=precision))
    with Products() as products:
        trainer.train()
    before, after = (m.model.layers[0].mlp.experts.down_proj for m in (model, trainer.model))
    assert set(products.dtypes) == {dtype} and after.dtype == torch.float32 and not torch.equal(before, after)


@pytest.fixture
def base_model(tmp_path):
    """Its files name another end than its template writes. It has no pad token, and id 0 is "!"."""
    tokenizer = huggingface.byte_tokenizer()
    _, entry = saved(tmp_path, tokenizer=tokenizer, eos_token_id=tokenizer.eos_token_id, initializer_range=0.02)
    talk = [says("user", "a"), says("assistant", "Hi!Bob."), says("user", "b"), says("assistant", "no")]
    chat = {"name": "chat", "path": write_rows(tmp_path / "talk.jsonl", [{"messages": talk}])}
    ask = {"name": "chat", "path": write_rows(tmp_path / "ask.jsonl", [{"prompt": "a"}])}
    configs = {"model": entry, "data": {"train": chat, "predict": {"ask": ask}}, "optim": {"lr": 1e-2}}
    return configs | {"train": {"batch_size": 1, "iters": 80}, "checkpoint": {"every": 80}}


def test_a_base_model_that_was_tuned_to_chat_stops_at_the_end_of_its_turn(base_model, exported):
    train, export, out = exported
    trainer = train("language_model", base_model)
    file = trainer.write_predictions()["ask"]
    assert files.rows(file.parent, file.name)[0]["text"] == "Hi!Bob."
    assert export()[0] == 0
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(out), trainer.tokenizer
    ids = tokenizer.apply_chat_template([says("user", "a")], add_generation_prompt=True, return_tensors="pt").input_ids
    assert tokenizer.decode(model.generate(ids, max_new_tokens=20)[0, ids.shape[1] :]) == "Hi!Bob.<|im_end|>"
    (answer,) = continuations(trainer.model.eval(), [ids[0]], {"stop_strings": ["b"]}, tokenizer, None)
    assert tokenizer.decode(answer) == "Hi!Bob"


def test_an_adapter_that_would_never_stop_is_refused(base_model, exported):
    pytest.importorskip("peft")
    train, export, out = exported
    base_model["model"]["lora"], base_model["train"]["iters"] = True, 1
    end = train("language_model", base_model).tokenizer.convert_tokens_to_ids("<|im_end|>")
    status, said = export()
    assert status == 2 and "end its turn with <|im_end|>" in said
    assert export("--merge")[0] == 0 and end in transformers.GenerationConfig.from_pretrained(out).eos_token_id


def test_the_exported_tokenizer_of_a_tagger_also_gives_words_their_spaces(tmp_path, exported):
    (train, export, out), words = exported, ["We", "met", "on", "Monday"]
    huggingface.tokenizer().backend_tokenizer.model.save(str(tmp_path))
    tokenizer = transformers.GPT2Tokenizer.from_pretrained(tmp_path, eos_token="<|im_end|>")
    _, entry = saved(tmp_path, "gpt2", tokenizer, vocab_size=len(tokenizer))
    entry["auto_class"], rows = "AutoModelForTokenClassification", [{"words": words, "tags": ["O", "O", "O", "day"]}]
    options = {"inputs": "words", "targets": "tags", "classes": ["O", "day"]}
    trainer = train("huggingface", config(tmp_path, entry, rows, batch_size=1) | {"huggingface": options})
    ids = trainer.collate(rows)["input_ids"][0].tolist()
    assert tokenizer.decode(ids) == " We met on Monday" and export()[0] == 0
    assert transformers.AutoTokenizer.from_pretrained(out)(words, is_split_into_words=True).input_ids == ids
