import pytest
import torch

from jitkit.probing.batch import Batch, batch_axes
from jitkit.probing.independence import sample_dependence


@pytest.mark.parametrize(
    ("shape", "stored", "axis"),
    [((1, 3, 8, 8), None, 0), (("time", "batch", 4), None, 1), ((2, None, 128), None, 1), ((7, 1, 4), 1, 1)],
)
def test_the_likeliest_batch_axis_comes_first(shape, stored, axis):
    assert batch_axes(shape, stored)[0] == axis


@pytest.mark.parametrize("fixed_size", [None, 3])
@pytest.mark.parametrize(("axis", "mixes"), [(0, True), (1, False)])
def test_only_a_sum_along_the_batch_makes_samples_depend_on_each_other(fixed_size, axis, mixes):
    batch = Batch((torch.zeros(3, 4),), (0,), 3).made_up(3)
    assert (sample_dependence(lambda x: x.cumsum(axis), batch, fixed_size) > 0) is mixes
