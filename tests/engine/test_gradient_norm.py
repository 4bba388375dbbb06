import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from framework.parallel.gradient_norm import gradient_norm

CPU = torch.device("cpu")


@given(
    shapes=st.lists(st.lists(st.integers(1, 9), max_size=3), min_size=1, max_size=4),
    exponent=st.integers(-30, 30),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
    seed=st.integers(0, 99),
)
def test_the_exact_norm_is_right_and_does_not_depend_on_the_order_of_rows(shapes, exponent, dtype, seed):
    draw = torch.Generator().manual_seed(seed)
    gradients = [(torch.randn(shape, generator=draw) ** 3 * 10.0**exponent).to(dtype) for shape in shapes]
    norm = gradient_norm(gradients, CPU, exact=True)
    assert norm.item() == pytest.approx(math.hypot(*(g.double().norm() for g in gradients)), rel=1e-6, abs=0)
    shuffled = [g[torch.randperm(len(g), generator=draw)] if g.ndim else g for g in gradients]
    assert gradient_norm(shuffled, CPU, exact=True) == norm


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_it_is_finite_only_if_every_element_is(bad):
    assert gradient_norm([torch.zeros(3, 2)], CPU, exact=True) == 0
    assert not gradient_norm([torch.ones(3, 2), torch.tensor([1.0, bad])], CPU, exact=True).isfinite()
