"""Habits from Lightning that would silently do something else here."""

from tests.support import files, toy


def test_a_hook_that_is_never_called_and_a_metric_beside_the_loss_get_a_warning_each(tmp_path):
    class Ported(toy.Toy):
        def compute_loss(self, batch):
            return {"loss": super().compute_loss(batch)["fit"], "accuracy": 0.5}

        def on_fit_end(self):
            pass

        def validation_step(self, batch):  # which eval_step may call
            pass

    toy.train(tmp_path, Ported)
    hook, terms = (line for line in files.log(tmp_path).splitlines() if " WARNING " in line)
    assert "never calls on_fit_end" in hook and "after_training" in hook and '"loss" and also accuracy' in terms
