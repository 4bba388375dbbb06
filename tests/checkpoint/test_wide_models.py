import pytest
import torch
from torch import nn

from framework.checkpoint.wide_models import load_state_dict


def wide(calls):
    shared, renaming = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2))
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(100)), shared, shared, nn.BatchNorm1d(2), renaming)
    model.append(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))).register_module("none", None)

    def rename(state, prefix, *_):
        calls.append((prefix, list(state)))
        if f"{prefix}old" in state:
            state[f"{prefix}0.bias"] = state.pop(f"{prefix}old")

    renaming._register_load_state_dict_pre_hook(rename)
    for module in (shared, renaming, model):
        module.register_load_state_dict_post_hook(lambda module, keys: calls.append((type(module), repr(keys))))
    return model


@pytest.mark.oldest
def test_it_loads_what_torch_does_and_calls_the_same_hooks():
    weights, calls = wide([]).state_dict(), ([], [])
    weights["103.old"] = weights.pop("103.0.bias")
    ours, theirs = map(wide, calls)
    load_state_dict(ours, weights), theirs.load_state_dict(weights)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert calls[0] == calls[1] and len(calls[0]) == 5 and "103.old" in weights


@pytest.mark.parametrize("change", [{"7.bias": None}, {"7.more": torch.ones(1)}, {"7.bias": torch.ones(3)}, {"x.y": 1}])
def test_it_is_strict(change):
    weights = {key: value for key, value in (wide([]).state_dict() | change).items() if value is not None}
    with pytest.raises(RuntimeError, match=next(iter(change))):
        load_state_dict(wide([]), weights)
