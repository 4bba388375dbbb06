"""A language model that samples in its step, beside a reference that was copied from pretrained weights."""

import copy

import pytest
import torch

from framework import Trainer
from tests.support import files
from tests.support.groups import in_group

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.slow


class InTheLoss(Trainer):
    """The answers end at different lengths, so the ranks call the model different numbers of times."""

    def build_model(self):
        return transformers.LlamaForCausalLM.from_pretrained(self.configs["base"]).train()

    def build_auxiliary_models(self):
        return {"reference": copy.deepcopy(self.model)}

    def build_train_data(self):
        return list(torch.randint(8, 32, (24, 4)))

    def answer(self, prompts):
        options = {"do_sample": True, "max_new_tokens": 16, "eos_token_id": [0, 1, 2, 3], "pad_token_id": 0}
        ids = self.model.generate(prompts, attention_mask=torch.ones_like(prompts), **options, **self.configs["more"])
        self.log("length", ids.shape[1])
        return ids

    def loss_of(self, ids):
        outputs = self.model(ids, labels=ids)
        return outputs.loss + (outputs.logits - self.auxiliary_models["reference"](ids).logits).square().mean()

    def compute_loss(self, prompts):
        return self.loss_of(self.answer(prompts))


class InAMap(InTheLoss):
    def take_step(self, step):
        answers = step.map(self.answer)
        for _ in range(2):
            step.update(answers, self.loss_of)


class InAMapWithItsOwnEval(InAMap):
    def build_auxiliary_models(self):
        return {"reference": copy.deepcopy(self.model).eval().requires_grad_(False)}


def train(folder, trainer, base, shard, pause_at=None, **more):
    configs = {"base": str(base), "more": more, "out_dir": folder, "pause_at": pause_at, "trainer_mode": "train_resume"}
    train = {"batch_size": 3, "micro_batch_size": 1, "iters": 4, "bitwise": True, "log_every": 1}
    others = {"distributed": {"shard": shard, "timeout": 60}, "params_hash": {"ignore": "more"}}
    trainer(configs | others | {"train": train}).train()


def whole_then_sharded(folder, trainer, base, **more):
    train(folder, trainer, base, False, pause_at=1)
    train(folder, trainer, base, True, pause_at=3, **more)
    train(folder, trainer, base, True, **more)


@pytest.mark.parametrize("trainer", [InTheLoss, InAMapWithItsOwnEval])
def test_sharded_ranks_generate_the_answers_of_one_process(tmp_path, trainer):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2)
    transformers.LlamaForCausalLM(config).save_pretrained(base := tmp_path / "base")
    train(tmp_path / "one", trainer, base, False)
    in_group(2, whole_then_sharded, tmp_path / "two", trainer, base, synced_gpus=True)
    files.assert_same_run(tmp_path / "two", tmp_path / "one")
    assert len(set(files.curve(tmp_path / "two", "train/length").values())) > 1
    assert files.load(tmp_path / "two")["auxiliary_models"]["reference"]["model"] == {}
