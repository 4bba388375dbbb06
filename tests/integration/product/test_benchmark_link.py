"""The slow link, the counters and the cost model of the benchmark. Its timings are no part of the tests."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from tools.benchmark import counters, link, model_check, one_step, predictions, sleepers, slow_link
from tools.benchmark.cost_model import Network, Step, cost
from tools.benchmark.rounds import in_processes
from tools.benchmark.sleepers import Job

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the counters of Linux")


def queues():
    return subprocess.check_output(["tc", "qdisc", "show", "dev", "lo"], text=True)


def test_only_the_benchmarks_own_namespace_is_slowed_down():
    if reason := slow_link.why_no_link():
        pytest.skip(reason)
    outside = queues()
    with slow_link.new_link() as own, ThreadPoolExecutor(1, initializer=own.enter) as inside:
        assert "tbf" not in inside.submit(queues).result()
        own.slow_down()
        assert "rate 1Gbit" in inside.submit(queues).result()
        assert queues() == outside


@pytest.mark.parametrize("part", [link.step_times, model_check.check])
def test_without_a_namespace_one_line_says_why(part, tmp_path, monkeypatch):
    (tmp_path / "unshare").write_text("#!/bin/sh\necho unshare failed: Operation not permitted >&2\nexit 1\n")
    (tmp_path / "unshare").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    (line,) = part(1)
    assert "Operation not permitted" in line and "\n" not in line


def test_bytes_are_counted_at_the_end_that_received_them():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
        server.accept()[0] as accepted,
    ):
        client.sendall(bytes(1234))
        accepted.recv(1234, socket.MSG_WAITALL)
        received, here, there = counters.bytes_received(), accepted.getsockname(), client.getsockname()
    assert (received[here, there], received[there, here]) == (1234, 0)


def test_the_peak_has_freed_memory_in_it_until_it_is_reset():
    counters.reset_peak_memory()
    torch.ones(50_000_000)
    assert counters.peak_memory() - counters.memory() > 150e6
    counters.reset_peak_memory()
    assert counters.peak_memory() - counters.memory() < 50e6


def weight_after_two_steps(job):
    weight = sleepers.train(job, 2, lambda: None)[0].weight.detach()
    return (weight.full_tensor() if job.shards > 1 else weight).mean().item()


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2])
def test_the_sleeping_contenders_take_the_same_steps(shards):
    job = Job(2, 4, shards=shards, layers=2)
    for contender in (job, replace(job, bitwise=True), replace(job, by_hand=True)):
        # Each step takes the rate times twice the mean output, which is 1.5, shared among a million weights.
        assert in_processes(2, weight_after_two_steps, contender) == pytest.approx(-2 * 0.1 * 2 * 1.5 / 1e6, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("bitwise", [False, True])
@pytest.mark.parametrize("job", [Job(3, 9, layers=2), Job(4, 8, shards=2, layers=2)], ids=["whole", "sharded"])
def test_the_ranks_send_what_the_cost_model_says(job, bitwise):
    job = replace(job, bitwise=bitwise)
    sent = one_step.bytes_and_memory(job).sent.total()
    assert sent / job.ranks == pytest.approx(model_check.predicted(job).sent, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2, 4])
def test_bitwise_adds_up_within_a_node_before_it_sends_to_another(shards):
    """Each node sends half of its sum. Whole sums then come back, or else the weights travel, twice."""
    job = Job(4, 4, bitwise=True, shards=shards, layers=2, node=2)
    _, between = one_step.bytes_and_memory(job).bytes_within_and_between(2)
    gather = (2 + 3 + 2 + 3) / 4  # of the three messages of gloo's broadcast from each rank, those that cross
    assert between / job.gradient_bytes == pytest.approx(1 + (2 * gather if shards == 4 else 1), rel=0.01)


def test_an_all_to_all_leaves_a_node_more_often_than_a_ring():
    network = Network(node=8, within=1e9, between=1)
    assert network.ring(64, 64).seconds == 63  # one link of the ring
    assert network.all_to_all(64, 64).seconds == pytest.approx(8 * 56)  # each rank to each of the other nodes' ranks
    assert network.ring(64, 8).seconds < 1e-6


def test_the_model_hides_all_but_the_last_bucket_behind_a_long_backward_pass():
    step = Step(2, 1, False, 1, gradient=100 * 2**20, units=25, forward=1, backward=10)
    network = Network(2, 100 * 2**20, 0)  # the all-reduce takes a second
    assert cost(step, network).seconds == 11.25
    assert cost(replace(step, backward=0), network).seconds == 2


def test_predictions_are_marked_and_say_what_does_not_fit():
    (text,) = predictions.predictions(1)
    too_large = {tuple(line.split(" | ")[::2][:2]) for line in text.splitlines() if "does not fit" in line}
    assert text.startswith("PREDICTED")
    assert too_large == {("| 7B", "default"), ("| 7B", "bitwise")}
