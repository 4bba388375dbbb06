"""A step's time, bytes and memory in each mode, derived from the algorithms. No constant is fitted.

It leaves out latency, the optimizer, and the time to copy and add. Every rank has the same number of micro-batches.
"""

from dataclasses import dataclass
from typing import NamedTuple

BUCKET = 25 * 2**20


@dataclass(frozen=True)
class Step:
    ranks: int
    each: int  # micro-batches for each rank
    bitwise: bool
    shards: int  # the size of a group that has the model once. 1 for a model that is not sharded.
    gradient: float  # bytes, and so are the weights
    units: int  # layers of equal size
    forward: float  # seconds for one micro-batch
    backward: float


class Traffic(NamedTuple):
    sent: float = 0  # bytes, by each rank
    seconds: float = 0

    def then(self, other: "Traffic") -> "Traffic":
        return Traffic(self.sent + other.sent, self.seconds + other.seconds)


@dataclass(frozen=True)
class Network:
    node: int  # ranks
    within: float  # bytes a second that a rank can send to the others of its node
    between: float  # bytes a second that can leave a node
    gloo: bool = False  # where an all-reduce stands in for a reduce-scatter, and the host waits for each gather

    def ring(self, size: float, group: int, stride: int = 1, passes: int = 1) -> Traffic:
        """An all-gather or a reduce-scatter of `size` bytes, or in two passes an all-reduce. It leaves a node once."""
        return self._traffic(passes * size, group, stride, leaving=1 / self._in_one_node(group, stride))

    def all_to_all(self, size: float, group: int, stride: int = 1) -> Traffic:
        """As many bytes as in a ring, but all that are for another node's ranks leave the node."""
        elsewhere = group - self._in_one_node(group, stride)
        return self._traffic(size, group, stride, leaving=elsewhere / max(group - 1, 1))

    def in_order(self, size: float, ranks: int, group: int) -> Traffic:
        """`train.bitwise`'s reduce-scatter: an all-to-all in each group, and one of its whole subtrees between them."""
        within = self.all_to_all(size, group)
        between = self.all_to_all(group.bit_count() * size / group, ranks // group, group)
        return within.then(between)

    def _in_one_node(self, group: int, stride: int) -> int:
        return min(group, max(self.node // stride, 1))

    def _traffic(self, size: float, group: int, stride: int, leaving: float) -> Traffic:
        sent = size * (group - 1) / group
        if group == self._in_one_node(group, stride):
            return Traffic(sent, sent / self.within)
        return Traffic(sent, max(sent / self.within, self.node * sent * leaving / self.between))


class Cost(NamedTuple):
    seconds: float
    sent: float  # bytes, by each rank
    memory: float  # a rank's peak in bytes, beyond weights, optimizer state and activations


def cost(step: Step, network: Network) -> Cost:
    if step.shards > 1:
        return (_sharded_bitwise if step.bitwise else _sharded)(step, network)
    return (_bitwise if step.bitwise else _default)(step, network)


def _default(step: Step, network: Network) -> Cost:
    """One all-reduce, beside the last backward pass. The passes before that add up outside DDP's buckets."""
    all_reduce = network.ring(step.gradient, step.ranks, passes=2)
    seconds = step.each * (step.forward + step.backward) + _after_backward(step, all_reduce.seconds)
    return Cost(seconds, all_reduce.sent, min(step.each, 2) * step.gradient + step.gradient / step.units)


def _bitwise(step: Step, network: Network) -> Cost:
    """An exchange for each wave of pairs, which has one micro-batch's time before its buffers are needed again."""
    waves, compute = -(-step.each // 2), step.forward + step.backward
    node = min(network.node, step.ranks)
    scatter = network.in_order(step.gradient, step.ranks, node)
    gather = network.ring(step.gradient / node, step.ranks // node, node).then(network.ring(step.gradient, node))
    stall = max(_after_backward(step, scatter.seconds) - compute, 0)
    seconds = max(  # either the computing sets the pace, or the link does from the first wave on
        step.each * compute + (waves - 1) * stall + _after_backward(step, scatter.seconds + gather.seconds),
        min(step.each, 2) * compute + _after_backward(step, waves * scatter.seconds + gather.seconds),
    )
    pending = _most_pending(2 * step.ranks, waves - 1) * step.gradient / step.ranks
    buckets = min(step.each, 2)  # one that arrives, and for a pair's second one that is being added
    memory = 2 * step.gradient + pending + buckets * min(BUCKET, step.gradient)
    return Cost(seconds, waves * scatter.sent + gather.sent, memory)


def _sharded(step: Step, network: Network) -> Cost:
    """Two gathers and a reduce-scatter in each round, and in the last an all-reduce between the replicas too."""
    gather = network.ring(step.gradient, step.shards)
    scatter = network.ring(step.gradient, step.shards, passes=2 if network.gloo else 1)
    replicas = network.ring(step.gradient / step.shards, step.ranks // step.shards, step.shards, passes=2)
    seconds = (step.each - 1) * _one_round(step, network, scatter.seconds)
    seconds += _one_round(step, network, scatter.seconds + replicas.seconds)
    memory = step.gradient / step.shards + _units_in_flight(step)
    return Cost(seconds, step.each * (2 * gather.sent + scatter.sent) + replicas.sent, memory)


def _sharded_bitwise(step: Step, network: Network) -> Cost:
    """Two gathers and an exchange in each round, and at the end a gather between the replicas that nothing hides."""
    gather, shard = network.ring(step.gradient, step.shards), step.gradient / step.shards
    scatter = network.in_order(step.gradient, step.ranks, min(network.node, step.shards))
    back = network.ring(shard, step.ranks // step.shards, step.shards)
    seconds = step.each * _one_round(step, network, scatter.seconds) + back.seconds
    memory = max(_most_pending(step.ranks, step.each) * step.gradient / step.ranks, shard) + _units_in_flight(step)
    return Cost(seconds, step.each * (2 * gather.sent + scatter.sent) + back.sent, memory)


def _one_round(step: Step, network: Network, sums: float) -> float:
    """A sharded micro-batch whose sums take the link so many seconds."""
    gather = network.ring(step.gradient, step.shards)
    late = min(2 / step.units, 1)  # sums begin one unit late, so two come after the backward pass
    backward = _with_gathers(step.backward, gather, network, beside=(1 - late) * sums)
    return _with_gathers(step.forward, gather, network) + backward + late * sums


def _after_backward(step: Step, seconds: float) -> float:
    """What is left of traffic that goes in buckets beside a backward pass: the last bucket, or the link's backlog."""
    share = min(BUCKET / step.gradient, 1)
    return max(share * seconds, seconds - (1 - share) * step.backward)


def _with_gathers(compute: float, gather: Traffic, network: Network, beside: float = 0) -> float:
    """A pass through the sharded model, while the link also has `beside` seconds of sums to carry."""
    return gather.seconds + max(compute, beside) if network.gloo else max(compute, gather.seconds + beside)


def _most_pending(leaves_at_a_time: int, times: int) -> int:
    """The tree keeps a sum for each set bit of the number of leaves so far."""
    return max((leaves_at_a_time * time).bit_count() for time in range(times + 1))


def _units_in_flight(step: Step) -> float:
    """The weights of two units, the gradients of two, the table to be sent, and the one before it or its answer."""
    return 6 * step.gradient / step.units
