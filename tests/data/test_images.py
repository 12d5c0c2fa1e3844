import numpy as np
import pytest
from PIL import Image

from jitkit.data.reading import from_arrays
from jitkit_converters.errors import JitkitError
from tests.support.data_samples import pixels_of

COLOUR = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8)
PLANAR = COLOUR.transpose(0, 3, 1, 2)
GREY = COLOUR[..., 0]


def read(array, shape=None, **options):
    return pixels_of(from_arrays(array, [0, 1], **options).images, shape)


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (COLOUR, {}),
        (PLANAR, {}),
        (COLOUR / 255, {}),
        (COLOUR.astype(np.uint16) * 257, {}),
        (COLOUR / 255 * 16, {"pixel_max": 16}),
        (np.concatenate([COLOUR, np.full((2, 8, 8, 1), 255, np.uint8)], 3), {}),
        (COLOUR.reshape(2, -1), {"channels": "last"}),
        (PLANAR.reshape(2, -1), {"image_shape": (3, 8, 8)}),
        (255 - COLOUR, {"invert": True}),
        (np.concatenate([255 - COLOUR, np.full((2, 8, 8, 1), 255, np.uint8)], 3), {"invert": True}),
        (COLOUR.swapaxes(1, 2), {"transpose": True}),
    ],
)
def test_layouts_and_scales_give_the_same_images(stored, options):
    np.testing.assert_allclose(read(stored, (3, 8, 8), **options), PLANAR, atol=1e-3)


@pytest.mark.parametrize("size", [(5, 3), (20, 12)])
def test_resizing_agrees_with_pillow(size):
    expected = Image.fromarray(GREY[0].astype(np.float32)).resize(size[::-1], Image.Resampling.BILINEAR)
    np.testing.assert_allclose(read(GREY, (1, *size))[0, 0], expected, atol=1e-3)


def test_colour_becomes_grey_as_in_pillow():
    np.testing.assert_allclose(read(COLOUR, (1, 8, 8))[0, 0], Image.fromarray(COLOUR[0]).convert("L"), atol=0.51)


def test_grey_becomes_colour_and_back_exactly():
    colour = read(GREY, (3, 8, 8))
    np.testing.assert_array_equal(colour[:, 2], GREY)
    np.testing.assert_array_equal(read(colour, (1, 8, 8))[:, 0], GREY)


def test_rows_of_unknown_size_are_folded_but_never_resized():
    rows = GREY.reshape(2, -1)[:, :35]
    np.testing.assert_array_equal(read(rows, (1, 5, 7)), rows.reshape(2, 1, 5, 7))
    with pytest.raises(JitkitError, match=r"35 values.*--image-shape"):
        read(rows, (1, 6, 6))


@pytest.mark.parametrize("stored", [COLOUR.reshape(2, -1), COLOUR[:, :3]], ids=["flat", "3 x 8 x 3"])
def test_an_unknown_channel_order_is_not_guessed(stored):
    with pytest.raises(JitkitError, match="--channels"):
        read(stored)


def test_dim_pixels_are_pointed_out(caplog):
    read(GREY % 17)
    assert "--pixel-max 16" in caplog.text


def test_an_unknown_option_lists_the_known_ones():
    with pytest.raises(JitkitError, match=r"'inverted'.*invert"):
        read(GREY, inverted=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_shape": (3, 8, 8)}, "would scramble"),
        ({"image_shape": 192}, "two or three sizes"),
        ({"pixel_max": "16"}, "a number above 0"),
    ],
)
def test_options_that_do_not_suit_the_images_are_refused(options, message):
    with pytest.raises(JitkitError, match=message):
        read(COLOUR, **options)
