"""`samerun reproduce`."""

import json
import shutil

import pytest

from tests.support import files

SAME, DIFFERENT = "The bits are the same", "The bits are NOT the same"


def reproduce(lab, run, *flags, **options):
    return lab.samerun("reproduce", run, "--out_dir=again", *flags, **options)


def test_each_launch_has_its_values_code_and_processes_once_the_code_is_deleted(lab):
    lab.train_with_changes("run")
    before = files.contents(lab.root / "run")
    for folder in ("output", "parts"):
        shutil.rmtree(lab.root / folder)
    lab.project.write("trainers/__init__.py", "raise ValueError('of today')")
    reproduce(lab, "run", status=1, KILL_AT=6)
    assert SAME in reproduce(lab, "run")
    files.assert_same_run(lab.root / "again", lab.root / "run")
    assert lab.record("again")["launches"] == lab.record("run")["launches"]
    assert files.contents(lab.root / "run") == before
    assert "Training" not in (output := reproduce(lab, "run")) and SAME in output
    assert "holds another run" in reproduce(lab, "run", "--set=seed=1", status=2)


@pytest.mark.slow
def test_a_renamed_project_has_its_data_and_the_stored_modules_from_outside_it(lab, tmp_path_factory):
    """With processes of its own, which have imported nothing yet, and from another working directory."""
    outside = tmp_path_factory.mktemp("outside")
    (outside / "shared").mkdir()
    (outside / "shared/rates.py").write_text("RATE = float(open(__file__[:-2] + 'txt').read())\n")
    (outside / "shared/rates.txt").write_text("0.03")
    (outside / "base.py").write_text("trainer_configs = {'ema': {'decay': 0.5}}\n")
    lab.project.write(
        "trainers/__init__.py",
        "import pkgutil\nfor m in pkgutil.iter_modules(__path__): __import__(f'trainers.{m.name}')\n",
    )
    lab.project.write("trainers/slow.py", "from tests.support import toy\ntoy.Toy.heat = 3.0\n")
    imports = f"import sys\nsys.path.append({str(outside)!r})\nfrom shared.rates import RATE\n"
    config = f"trainer_configs = toy.config(extends={str(outside / 'base.py')!r}, optim__lr=RATE, "
    lab.edit(lab.project.config, "trainer_configs = toy.config(", imports + config)
    lab.train(lab.project.folder)
    (outside / "shared/rates.py").write_text("RATE = 1\n")
    (outside / "base.py").unlink()
    shutil.rmtree(lab.root / "trainers")
    (moved := outside / "renamed").mkdir()
    for name in ("output", "data"):
        (lab.root / name).rename(moved / name)
    run = moved / lab.project.folder.relative_to(lab.root)
    status, out, err = lab.project.command("reproduce", run, "--out_dir=again")
    assert status == 0 and SAME in out, err
    files.assert_same_run(lab.root / "again", run)


def test_other_bits_give_status_1_and_the_packages_are_named(lab):
    lab.train("run", "--pause_at=7")
    index = lab.root / "run/code/samerun-code.json"
    record = json.loads(index.read_text())
    record["versions"][0]["packages"] |= {"numpy": "0.1", "gone": "2.0"}
    index.write_text(json.dumps(record))
    output = reproduce(lab, "run", status=1, SHIFT=1.001)
    assert DIFFERENT in output and "at iteration 2, train/loss" in output and "tensors differ at iteration 7" in output
    assert output.index("numpy 0.1 -> ") < output.index("gone 2.0 -> none") < output.index("Training")


def test_weights_that_differ_count_even_if_no_logged_value_does(lab):
    lab.train("run", "--set=train.iters=1", "--set=eval=false")
    output = reproduce(lab, "run", "--set=optim.weight_decay=0.5", status=1)
    assert "metrics are the same" in output and DIFFERENT in output and "optim.weight_decay" in output


def test_on_fewer_processes_each_step_keeps_its_micro_batches(lab):
    lab.train("run", "--nproc=3", "--set=train.iters=2", "--set=checkpoint=false", "--set=train.log_every=1")
    lab.project.command("reproduce", "run", "--out_dir=again", "--nproc=1", fork_ranks=True)
    ours, theirs = (files.curve(lab.root / run, "train/loss") for run in ("again", "run"))
    assert ours[1] == theirs[1] and lab.record("again")["launches"][0]["processes"] == 1
    assert not files.checkpoints(lab.root / "again")


def test_secrets_come_from_the_project_and_the_record_and_stay_masked(lab):
    secret, given = "FAKE_c0de_9f8e7d6c5b", "FAKE_given_1a2b3c4d"
    lab.project.write("parts/scale.py", f'PASSWORD = "{secret}"\nSCALE = len(PASSWORD) / 10\n')
    lab.train("run", f"--set=api_key={given}", "--pause_at=5")
    lab.resume("run")
    lab.edit("parts/scale.py", "/ 10", "/ 1000")
    output = reproduce(lab, "run") + lab.fork("run", 3, "fork")
    stored = files.contents(lab.root / "again") | files.contents(lab.root / "fork")
    assert not any(secret.encode() in content for content in stored.values())
    assert [name for name in stored if given.encode() in stored[name]] == ["run.json"]
    assert (lab.root / "fork/run.json").stat().st_mode & 0o077 == 0 and secret not in output and given not in output

    (lab.root / "parts/scale.py").unlink()
    record = lab.root / "run/run.json"
    record.write_text(record.read_text().replace(given, "***"))  # as it comes from a mirror
    shutil.rmtree(lab.root / "again")
    assert "Give --set api_key=" in reproduce(lab, "run", status=2)
    assert "a masked secret in parts/scale.py" in reproduce(lab, "run", f"--set=api_key={given}", status=1)


def test_a_pause_leaves_its_rows_and_a_stop_by_a_signal_leaves_none(lab):
    lab.train("run", "--pause_at=3")
    lab.resume("run", status=143, TERM_AT=5)
    lab.resume("run")
    reproduce(lab, "run")
    files.assert_same_run(lab.root / "again", lab.root / "run")
    assert files.curve(lab.root / "again", "paused") == {3: True}


def test_neither_a_reproduction_nor_a_fork_counts_as_another_seed(lab):
    lab.train("run")
    lab.train("other", "--set=seed=1")
    reproduce(lab, "run")
    lab.fork("run", 4, "fork")
    _, out, _ = lab.project.command("runs", "run", "other", "again", "fork", "--group", "--json")
    assert {group.get("forked_at"): group["count"] for group in json.loads(out)} == {None: 2, 4: 1}
