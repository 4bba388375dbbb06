"""Sharding together with other people's libraries, and with searches and `verify`."""

import json

import pytest
import torch

from framework import Trainer
from tests.support import files, sharded
from tests.support.groups import in_group
from tests.support.project import TOY
from tests.support.searches import LOSS, Search

pytestmark = pytest.mark.slow


class HuggingFace(Trainer):
    def build_model(self):
        import transformers

        sizes = {"hidden_size": 12, "intermediate_size": 9, "num_attention_heads": 2, "num_hidden_layers": 2}
        if (kind := self.configs["kind"]) == "t5":
            config = transformers.T5Config(vocab_size=17, d_model=12, d_ff=9, d_kv=6, num_heads=2, num_layers=2)
            config.decoder_start_token_id = 0
            return transformers.T5ForConditionalGeneration(config)
        config = transformers.LlamaConfig(vocab_size=17, attention_dropout=0.1, tie_word_embeddings=True, **sizes)
        model = transformers.LlamaForCausalLM(config)
        if kind == "lora":
            import peft

            model.gradient_checkpointing_enable()
            return peft.get_peft_model(model, peft.LoraConfig(r=3, lora_dropout=0.1, task_type="CAUSAL_LM"))
        return model

    def build_train_data(self):
        return list(torch.randint(3, 17, (32, 6)))

    def build_eval_data(self):
        return {"val": list(torch.randint(3, 17, (5, 6)))}

    def compute_loss(self, batch):
        return self.model(input_ids=batch, labels=batch).loss

    def eval_step(self, batch):
        tokens = self.model.generate(input_ids=batch, max_new_tokens=2 + self.batch_indices[0], pad_token_id=0)
        return {"loss": self.compute_loss(batch), "token": tokens[:, -1].float()}


def train_each(folder, shard, **changes):
    train = {"batch_size": 6, "micro_batch_size": 2, "iters": 3, "log_every": 1, "bitwise": True}
    for kind in ("llama", "lora", "t5"):
        configs = {"kind": kind, "out_dir": folder / kind, "train": train, "distributed": {"shard": shard}}
        HuggingFace(configs | {"trainer_mode": "train_resume", "optim": {"clip_grad_norm": 0.1}} | changes).train()


@pytest.mark.usefixtures("forks_have_transformers")
def test_hugging_face_models_and_peft_keep_their_bits_and_generate(tmp_path):
    pytest.importorskip("peft")
    train_each(tmp_path / "plain", shard=False)
    in_group(2, train_each, tmp_path / "sharded", shard=True)
    for kind, units in {"llama": "2 unit(s) from model.layers.0", "lora": "2 unit(s)", "t5": "4 unit(s)"}.items():
        files.assert_same_run(tmp_path / "sharded" / kind, tmp_path / "plain" / kind)
        assert units in files.log(tmp_path / "sharded" / kind)


def stop_and_go_on(folder, **changes):
    sharded.train(folder, pause_at=2, **changes)
    sharded.resume(folder, **changes)


def test_a_schedule_free_optimizer(tmp_path):
    pytest.importorskip("schedulefree")
    optim = {"name": "schedulefree.AdamWScheduleFree", "lr": 0.02, "eps": 1e-3}
    changes = {"optim": optim, "train__bitwise": False, "train__iters": 4}
    sharded.train(tmp_path / "plain", shard=False, **changes)
    in_group(2, stop_and_go_on, tmp_path / "sharded", **changes)
    for key in ("model", "training_weights"):
        torch.testing.assert_close(*(files.load(tmp_path / name)[key] for name in ("sharded", "plain")))
    assert "bit for bit" in files.log(tmp_path / "sharded")


SHARDED = TOY + 'trainer_configs["distributed"] = {"shard": {"modules": "body"}}\n'
BITWISE = ["--set=train.bitwise=true", "--set=train.micro_batch_size=8", "--set=train.iters=4"]


def test_verify(project):
    project.write_config(SHARDED)
    job = project.fork("verify", "--steps=4", "--nproc=2", "--config_file", project.config, fork_ranks=True)
    verdicts = [line.split()[0] for line in job.ends_with(0).out.splitlines()]
    assert verdicts.count("same") == 5


@pytest.mark.parametrize("command", ["study", "pbt"])
def test_a_search_has_the_same_results_sharded_and_mirrors_each_run_apart(project, capsys, command):
    project.write_config(SHARDED)
    rules = "method: grid\n" if command == "study" else "population: 2\ninterval: 2\nfraction: 0.5\n"
    search = Search(project, capsys, command).write(LOSS + rules + "parameters: {optim.lr: {values: [0.01, 0.05]}}")
    runs = "trial" if command == "study" else "member"
    search.run(*BITWISE)
    plain = search.folder.rename(project.root / "plain")
    search.run(*BITWISE, "--nproc=2", f"--set=checkpoint.mirror=file://{project.root}/mirror")
    for number in range(2):
        assert list(search.folder.glob(f"{runs}-{number}/epc*/shards"))
        files.assert_same_run(search.folder / f"{runs}-{number}", plain / f"{runs}-{number}")
        [mirror] = project.root.glob(f"mirror/{search.folder.name}-*/{runs}-{number}")
        [manifest] = [json.loads(file.read_text()) for file in mirror.glob("manifests/*")]
        assert manifest["checkpoints"].keys() == {path.name for path in search.folder.glob(f"{runs}-{number}/epc*")}
    if command == "pbt":
        files.assert_same_bits(*(torch.load(folder / "best_weights.pt") for folder in (search.folder, plain)))
