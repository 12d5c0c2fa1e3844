import copy
from dataclasses import replace

import pytest
import torch

import jitkit
from tests.support.data_samples import sample

X, Y = sample()


def test_images_are_the_column_image():
    split = jitkit.from_arrays(X, Y).subset(slice(3, 6))
    assert split.columns == {"image": split.images}
    assert split.images.take(split.rows)[:, 0].tolist() == X[3:6].tolist()
    assert split.locate(1) == split.images.name(4) == "the array, image 4"
    assert split.images.white == split.images.pixel_max == 255


def test_a_split_is_built_and_replaced_by_its_images_or_its_columns():
    first, other = jitkit.from_arrays(X, Y), jitkit.from_arrays(X / 255, Y).images
    assert jitkit.Split("mine", other, first.labels, first.rows, ("a", "b", "c")).images is other
    assert jitkit.Split(source="mine", images=other, labels=first.labels, rows=first.rows).classes is None
    assert replace(first, images=other).images is other
    assert replace(first, source="mine").images is first.images
    with pytest.raises(AttributeError, match="holds no images"):
        _ = replace(first, columns={"depth": other}).images


def test_a_users_own_images_become_a_column():
    class Grey:
        shape, white, in_memory = (1, 2, 2), 1.0, True

        def __len__(self):
            return 3

        def take(self, indices, shape):
            return torch.full((len(indices), *shape), 0.5)

        def name(self, index):
            return f"grey {index}"

    split = jitkit.Split("mine", Grey(), torch.arange(3), torch.arange(3))
    assert (split.images.take(split.rows).shape, split.images.pixel_max, split.locate(2)) == ((3, 1, 2, 2), 1, "grey 2")


def test_a_stratified_fold_keeps_the_shares_and_a_sample_of_each_class():
    labels = torch.tensor([0] * 80 + [1] * 15 + [2] * 5 + [3])
    split = jitkit.from_arrays(torch.zeros(101, 4, 4), labels)
    for seed in range(5):
        rest, fold = split.hold_out(0.2, seed, stratified=True)
        assert fold.labels.bincount(minlength=4).tolist() == [16, 3, 1, 0]
        assert sorted([*rest.rows.tolist(), *fold.rows.tolist()]) == list(range(101))
    assert split.hold_out(0.99, 0, stratified=True)[0].labels.tolist() == [0, 1, 2, 3]


def test_a_copy_of_arrays_that_may_be_images_still_gives_them():
    split = copy.deepcopy(jitkit.from_arrays(torch.rand(6, 8, 5), torch.arange(6)).subset(slice(4)))
    assert (len(split), split.images.shape) == (4, (1, 8, 5))
