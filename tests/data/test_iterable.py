import pytest

from framework import UsageError
from tests.support import files, toy
from tests.support.groups import in_group
from tests.support.scenarios import move_between, samples_by_step


def stop_twice(folder, **changes):
    toy.train(folder / "unbroken", seen=folder / "seen", **changes)
    statuses = [toy.resume(folder / "broken", events={step: "SIGTERM"}, **changes) for step in (1, 6, None)]
    assert statuses == [143, 143, 0]


@pytest.mark.oldest
@pytest.mark.parametrize("dataset", [toy.Stream, toy.ShardedStream, toy.ShufflingStatefulStream])
@pytest.mark.parametrize(("processes", "workers"), [(1, 0), (2, 2), (3, 1)])
@pytest.mark.slow
def test_a_stream_resumes_exactly(tmp_path, dataset, processes, workers):
    changes = {"data__train__name": dataset, "data__num_workers": workers, "train__micro_batch_size": 5}
    in_group(processes, stop_twice, tmp_path, **changes)
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    steps = samples_by_step(tmp_path / "seen")
    assert all(len(samples) == 24 for samples in steps.values())
    seen = [index for step in range(5) for index, _ in steps[step]]
    if dataset is toy.ShardedStream:  # small shards start again while the large one goes on
        assert {index for samples in steps.values() for index, _ in samples} == set(range(60))
    else:
        assert sorted(seen) == sorted(2 * list(range(60)))


def test_a_stream_with_state_of_its_own_seeks(tmp_path):
    changes = {"data__train": {"name": toy.StatefulStream, "size": 500, "reads": tmp_path / "reads"}}
    toy.train(tmp_path, events={7: "SIGTERM"}, **changes)
    toy.resume(tmp_path, **changes)
    reads = list(map(int, (tmp_path / "reads").read_text().split()))
    probed = 2 * [0, 1, 2, 3]  # by each launch, for its fingerprint
    # One to see that it has any, a step at the stop for the resume check, and one to start it again.
    assert reads == [*probed, 0, *range((7 + 1) * 24), *probed, *range(7 * 24 - 1, 12 * 24)]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_evaluation_stream_with_state_is_read_whole_each_time(tmp_path, workers):
    class Indexing(toy.Toy):
        def eval_step(self, batch):
            return {"loss": batch["index"]}

    toy.train(tmp_path, Indexing, data__evaluate__val__name=toy.StatefulStream, data__num_workers=workers)
    assert list(files.curve(tmp_path, "val/loss").values()) == [12] * 4


def test_a_stream_whose_state_could_not_be_saved_is_refused_at_the_start(tmp_path):
    class Odd(toy.StatefulStream):
        def state_dict(self):
            return {"next": self.next, "seen": set()}

    with pytest.raises(UsageError, match=r"state_dict\(\)\['seen'\] is of type set"):
        toy.train(tmp_path, data__train__name=Odd)
    assert not (tmp_path / "train.txt").exists()


def test_a_stream_without_shards_goes_on_where_it_was_on_any_count(tmp_path):
    toy.train(tmp_path / "one", data__train__name=toy.Stream, seen=tmp_path / "a")
    move_between([2, 3, 1], tmp_path / "moved", data__train__name=toy.Stream, seen=tmp_path / "b")
    assert samples_by_step(tmp_path / "a") == samples_by_step(tmp_path / "b")


def test_a_sharded_stream_says_so_when_it_cannot(tmp_path):
    move_between([2, 1], tmp_path, data__train__name=toy.ShardedStream)
    assert "no longer exactly the same run" in files.log(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train__epochs": 2}, "no length, so train.epochs cannot count in epochs"),
        ({"data__train__size": 0}, "training set is empty"),
        ({"data__train": {"name": toy.ShardedStream, "size": 2}, "data__num_workers": 3}, "shard 2 of 3 .* is empty"),
    ],
)
def test_a_stream_that_cannot_serve_is_refused(tmp_path, changes, message):
    with pytest.raises(UsageError, match=message) as caught:
        toy.train(tmp_path, **{"data__train__name": toy.Stream} | changes)
    assert "Traceback" not in str(caught.value)
