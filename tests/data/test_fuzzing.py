import pytest

from tests.support.data_fuzzing import fuzz_data


@pytest.mark.filterwarnings("ignore:::PIL")
def test_damaged_files_give_images_or_a_refusal():
    assert set(fuzz_data(runs=800, seed=0)) == {"read", "refused"}
