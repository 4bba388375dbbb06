import json
import math

import numpy as np
import pytest

from framework.report.columns import read_columns


@pytest.mark.parametrize("damage", ["", "\n", '{"iter": 3, "a\n', "[1]\n", '{"a": 1}\n'])
def test_rows_of_any_shape_keep_their_order_and_damage_costs_no_other_row(tmp_path, damage):
    rows = [{"iter": n, "a": n / 7} | ({"b": "text" if n == 3 else n} if n % 3 == 0 else {}) for n in range(1, 9000)]
    rows += [{"iter": 9000, "a": None, "time/eval": 1, "paused": True, "never": None}]
    lines = [json.dumps(row) + "\n" for row in rows]
    (file := tmp_path / "metrics.jsonl").write_text("".join([*lines[:5], damage, *lines[5:], '{"iter": 9001, "a": 1']))
    curves = {name: curve.tolist() for name, curve in read_columns(file, lambda row: row | {"best": 2}).items()}
    expected = {"a": [[n, n / 7] for n in range(1, 9000)], "b": [[n, n] for n in range(6, 9000, 3)]}
    expected["a"].append([9000, math.nan])
    expected |= {"time/eval": [[9000, 1]], "best": [[9000, 2]], "never": [[9000, math.nan]]}
    np.testing.assert_equal(curves, expected)
