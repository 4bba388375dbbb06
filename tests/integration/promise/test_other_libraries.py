"""Other people's models and optimizers, used as their own documentation uses them."""

import pytest
import torch

from framework import Trainer
from tests.support import files, toy
from tests.support.tracked import samerun


class Adapted(Trainer):
    def build_model(self):
        peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
        config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, bos_token_id=0, eos_token_id=0)
        base = transformers.GPT2LMHeadModel(config).eval()  # as from_pretrained leaves it
        base.gradient_checkpointing_enable()
        return peft.get_peft_model(base, peft.LoraConfig(lora_dropout=0.1, fan_in_fan_out=True))

    def build_train_data(self):
        return list(torch.randint(16, (32, 6)))

    def compute_loss(self, batch):
        return self.model(batch, labels=batch).loss


@pytest.mark.slow
def test_a_model_inside_a_peft_wrapper_trains_in_train_mode(tmp_path):
    configs = {"out_dir": tmp_path, "trainer_mode": "train_resume", "train": {"batch_size": 8, "iters": 4}}
    trainer, passes = Adapted(configs | {"pause_at": 2}), []
    trainer.model.get_base_model().transformer.h[0].mlp.c_fc.register_forward_hook(lambda *_: passes.append(1))
    trainer.train()
    assert all(module.training for module in trainer.model.modules())
    assert len(passes) == 2 * 2  # checkpointing runs each step's forward again

    saved = files.load(tmp_path)
    (trainer := Adapted(configs)).train()
    assert trainer.model.get_base_model().training and "Resume check passed" in files.log(tmp_path)

    torch.save({key: saved[key] for key in saved if key != "flags"} | {"format": 1}, tmp_path / "old")
    (trainer := Adapted(configs)).load_ckpt(str(tmp_path / "old"))
    trainer.train()
    assert trainer.model.get_base_model().training and files.deviations(tmp_path) == [(2, "train_mode")]


def wrapped(parameters, lr):
    return pytest.importorskip("schedulefree").ScheduleFreeWrapper(torch.optim.SGD(parameters, lr), momentum=0.9)


@pytest.mark.parametrize("name", ["schedulefree.AdamWScheduleFree", "schedulefree.SGDScheduleFree", wrapped])
def test_a_schedule_free_optimizer_gives_what_its_own_loop_does(tmp_path, capsys, name):
    pytest.importorskip("schedulefree")

    class Plain(toy.Toy):
        def compute_loss(self, batch):
            return super().compute_loss(batch)["fit"]

    exact = {"model": {"name": toy.Net, "dropout": 0, "norm": False}, "data__train__noise": 0, "train__batch_size": 60}
    changes = {"optim": {"name": name, "lr": 0.02}, **exact}
    by_hand = Plain(toy.config(**changes))
    by_hand.optimizer.train()
    for _ in range(12):
        by_hand.optimizer.zero_grad()
        by_hand.compute_loss(
            {"x": by_hand.train_data.x, "y": by_hand.train_data.y, "index": torch.arange(60)}
        ).backward()
        by_hand.optimizer.step()
    by_hand.optimizer.eval()

    (trainer := Plain(toy.config(tmp_path / "unbroken", **changes, eval__every=None))).train()
    torch.testing.assert_close(trainer.model.state_dict(), by_hand.model.state_dict(), rtol=1e-3, atol=1e-4)
    for events in ({4: "SIGTERM"}, {}):
        toy.resume(tmp_path / "broken", Plain, events=events, **changes)
    files.assert_same_state(tmp_path / "broken", tmp_path / "unbroken")
    samerun(capsys, "export", tmp_path / "broken", "--checkpoint=last", "--output", tmp_path / "export")
    files.assert_same_bits(torch.load(tmp_path / "export/model.pt"), trainer.model.state_dict())

    evaluator = Plain(toy.config(tmp_path / "evaluated", **changes, trainer_mode="eval"))
    evaluator.load_ckpt(str(files.checkpoints(tmp_path / "broken")[12]), True, True, False, False)
    assert evaluator.evaluate()["val/loss"] == files.curve(tmp_path / "broken", "val/loss")[12]


class Wrapped(toy.Toy):
    def build_optimizer(self):
        wrapper = getattr(pytest.importorskip("pytorch_optimizer"), self.configs["wrapper"])
        return wrapper(torch.optim.AdamW(self.model.parameters(), self.configs["optim"]["lr"]))


@pytest.mark.parametrize("wrapper", ["Lookahead", "ScheduleFreeWrapper"])
def test_a_wrapper_that_nests_its_optimizers_state_resumes(tmp_path, wrapper):
    toy.train(tmp_path / "unbroken", Wrapped, wrapper=wrapper)
    for events in ({4: "SIGTERM"}, {7: "SIGTERM"}, {}):
        toy.resume(tmp_path / "broken", Wrapped, wrapper=wrapper, events=events)
    files.assert_same_bits(*(files.load(tmp_path / run)["model"] for run in ("broken", "unbroken")))
    assert files.rows(tmp_path / "broken") == files.rows(tmp_path / "unbroken")
    assert files.deviations(tmp_path / "broken") == []

    toy.resume(tmp_path / "broken", Wrapped, wrapper=wrapper, train__iters=24, optim__lr=0.2)
    toy.train(tmp_path / "longer", Wrapped, wrapper=wrapper, train__iters=24, optim__lr=0.2)
    assert files.curve(tmp_path / "broken", "train/lr")[13] == files.curve(tmp_path / "longer", "train/lr")[13]
