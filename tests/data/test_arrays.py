import gzip
import lzma
import struct
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from jitkit.data.arrays.idx import read_idx
from jitkit.data.reading import from_arrays, load_data, load_images
from jitkit_converters.errors import JitkitError
from tests.support.data_samples import (
    IDX_CODES,
    assert_holds,
    idx_bytes,
    npy_bytes,
    npz_bytes,
    pixels_of,
    sample,
    write_files,
)

X, Y = sample()
TEST_X, TEST_Y = sample(5, seed=1)
IMAGES, LABELS = idx_bytes(X), idx_bytes(Y.astype(np.uint8))


def idx_set(pattern, test="t10k", pack=bytes):
    arrays = {"train": (X, Y), test: (TEST_X, TEST_Y)}
    return {
        pattern.format(split=split, role=role, n=array.ndim): pack(idx_bytes(array.astype(np.uint8)))
        for split, pair in arrays.items()
        for role, array in zip(("images", "labels"), pair, strict=True)
    }


PLAIN = "{split}-{role}-idx{n}-ubyte"
IDX_FOLDERS = {
    "plain": idx_set(PLAIN),
    "gzipped": idx_set(PLAIN + ".gz", pack=gzip.compress),
    "gzipped without the suffix": idx_set(PLAIN, pack=gzip.compress),
    "unpacked with the suffix": idx_set(PLAIN + ".gz"),
    "gzipped twice": idx_set(PLAIN + ".gz", pack=lambda raw: gzip.compress(gzip.compress(raw))),
    "xz": idx_set(PLAIN + ".xz", pack=lzma.compress),
    "dots": idx_set("{split}-{role}.idx{n}-ubyte"),
    "underscores": idx_set("{split}_{role}_idx{n}_ubyte"),
    "no suffix": idx_set("{split}-{role}"),
    "upper case": {name.upper(): raw for name, raw in idx_set(PLAIN + ".gz").items()},
    "torchvision": idx_set("MNIST/raw/" + PLAIN) | idx_set(f"MNIST/raw/{PLAIN}.gz", pack=gzip.compress),
    "a folder for each file": idx_set(f"{PLAIN}/{PLAIN}") | idx_set("{split}-{role}.idx{n}-ubyte"),
    "split folders": idx_set("{split}/{role}.idx", "test"),
    "emnist": idx_set("gzip/emnist-digits-" + PLAIN, "test") | {"gzip/emnist-digits-mapping.txt": "0 48\n"},
    "any script and strays": idx_set("мои 数据/" + PLAIN) | {"._train-images-idx3-ubyte": b"\0\5", "README": "Hi"},
}


@pytest.mark.parametrize("files", IDX_FOLDERS.values(), ids=IDX_FOLDERS)
def test_idx_folders_read_alike(tmp_path, files):
    data = load_data(write_files(tmp_path, files))
    assert_holds(data.train, X, Y)
    assert_holds(data.test, TEST_X, TEST_Y)
    assert data.val is None


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(hnp.arrays(st.sampled_from([np.dtype(name) for name in IDX_CODES]), hnp.array_shapes(max_dims=4, min_side=0)))
def test_any_idx_array_is_read_back_exactly(tmp_path_factory, array):
    path = tmp_path_factory.getbasetemp() / "array.idx"
    path.write_bytes(idx_bytes(array))
    np.testing.assert_array_equal(read_idx(path), array, strict=True)


@pytest.mark.parametrize("dtype", ["int16", "int32", "float32", "float64"])
def test_pixels_keep_their_stored_dtype(tmp_path, dtype):
    stored = (X / 255 if dtype == "float64" else X).astype(dtype)
    split = load_data(write_files(tmp_path, {"images.idx": idx_bytes(stored), "labels.idx": LABELS})).train
    assert_holds(split, X, Y)
    assert split.images.pixels.dtype == dtype


def test_qmnist_labels_are_the_first_column(tmp_path):
    extended = np.column_stack([Y, np.full((len(Y), 7), 326)]).astype(np.int32)
    files = {"qmnist-train-images-idx3-ubyte": IMAGES, "qmnist-train-labels-idx2-int": idx_bytes(extended)}
    assert_holds(load_data(write_files(tmp_path, files)).train, X, Y)


def test_one_of_several_data_sets_is_chosen_by_name(tmp_path):
    write_files(tmp_path, idx_set("MNIST/raw/" + PLAIN) | idx_set("FashionMNIST/raw/" + PLAIN))
    with pytest.raises(JitkitError, match=r"'fashion-mnist', 'mnist'.*--dataset"):
        load_data(tmp_path)
    assert "Fashion" in load_data(tmp_path, dataset="fashion").train.source
    assert "Fashion" not in load_data(tmp_path, dataset="MNIST").train.source


@pytest.mark.parametrize("name", ["t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"])
def test_a_single_file_finds_its_partner(tmp_path, name):
    data = load_data(write_files(tmp_path, idx_set(PLAIN)) / name)
    assert_holds(data.train, TEST_X, TEST_Y)
    assert data.test is None


def test_labels_can_be_named(tmp_path):
    write_files(tmp_path, {"a.npy": npy_bytes(X), "b.npy": npy_bytes(Y)})
    assert_holds(load_data(tmp_path / "a.npy", labels=tmp_path / "b.npy").train, X, Y)


NUMPY_FOLDERS = {
    "keras": {"set.npz": npz_bytes(x_train=X, y_train=Y, x_test=TEST_X, y_test=TEST_Y)},
    "camel case, flat": {"a.npz": npz_bytes(True, trainX=X.reshape(12, 36), trainY=Y, testX=TEST_X, testY=TEST_Y)},
    "a file for each split": {"train.npz": npz_bytes(x=X, y=Y), "test.npz": npz_bytes(arr_0=TEST_X, arr_1=TEST_Y)},
    "kmnist": {
        f"kmnist-{name}.npz": npz_bytes(arr_0=array)
        for name, array in {"train-imgs": X, "train-labels": Y, "test-imgs": TEST_X, "test-labels": TEST_Y}.items()
    },
    "npy, one-hot, fortran order": {
        f"{name}.npy": npy_bytes(np.asfortranarray(array))
        for name, array in {
            "X_train": X,
            "y_train": np.eye(3)[Y],
            "X_test": TEST_X,
            "y_test": np.eye(3)[TEST_Y],
        }.items()
    },
}


@pytest.mark.parametrize("files", NUMPY_FOLDERS.values(), ids=NUMPY_FOLDERS)
def test_numpy_files_read_alike(tmp_path, files):
    data = load_data(write_files(tmp_path, files))
    assert_holds(data.train, X, Y)
    assert_holds(data.test, TEST_X, TEST_Y)


def test_medmnist_has_a_validation_split_and_a_column_of_labels(tmp_path):
    arrays = {f"{split}_images": X for split in ("train", "val", "test")}
    np.savez(tmp_path / "m.npz", **arrays, **{name.replace("images", "labels"): Y[:, None] for name in arrays})
    assert_holds(load_data(tmp_path / "m.npz").val, X, Y)


def test_names_are_numbered_alike_across_splits(tmp_path):
    np.savez(tmp_path / "d.npz", x_train=X[:3], y_train=["dog", "cat", "emu"], x_test=X[:2], y_test=[b"emu", b"dog"])
    data = load_data(tmp_path / "d.npz")
    assert data.train.classes == data.test.classes == ("cat", "dog", "emu")
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([1, 0, 2], [2, 1])


def test_stored_class_names_are_kept(tmp_path):
    np.savez(tmp_path / "d.npz", images=X, labels=Y, class_names=["z", "y", "x"])
    split = load_data(tmp_path / "d.npz").train
    assert split.classes == ("z", "y", "x")
    assert_holds(split, X, Y)


@pytest.mark.parametrize("targets", [np.tri(12, 3), np.linspace(-1, 1, 12)], ids=["multi-hot", "real"])
def test_targets_stay_floats(targets):
    labels = from_arrays(X, targets).labels
    torch.testing.assert_close(labels, torch.tensor(targets, dtype=torch.float32).reshape(12, -1))


def test_from_arrays_shares_pixels_and_follows_the_given_classes():
    images = torch.from_numpy(X[:2])
    split = from_arrays(images, ["a", "b"], classes=["b", "a"])
    assert split.labels.tolist() == [1, 0]
    assert np.shares_memory(split.images.pixels, X)


def test_labels_of_minus_one_become_classes_on_request():
    split = from_arrays(X[:3], [1, -1, 1], labels_as="names")
    assert (split.classes, split.labels.tolist()) == (("-1", "1"), [1, 0, 1])


def changed(array, index, value):
    array = array.astype(np.float32)
    array[index] = value
    return array


def pair(images=IMAGES, labels=LABELS):
    return {"train-images-idx3-ubyte": images, "train-labels-idx1-ubyte": labels}


def one_npz(**arrays):
    return {"d.npz": npz_bytes(**arrays)}


def flipped(raw, index):
    return raw[:index] + bytes([raw[index] ^ 1]) + raw[index + 1 :]


BROKEN = {
    "counts differ": (pair(labels=idx_bytes(TEST_Y.astype(np.uint8))), "12 images, but .*labels-idx1.* has 5 labels"),
    "cut short": (pair(IMAGES[:-1]), "images-idx3-ubyte: its header claims 12 x 6 x 6 .* holds only 431"),
    "too long": (pair(IMAGES + bytes(36)), "holds more"),
    "huge claim": (pair(struct.pack(">4I", 0x803, 2**31, 2**31, 28)), "more than a file of 16 bytes can hold"),
    "gzip cut short": (pair(gzip.compress(IMAGES)[:-20]), "images-idx3-ubyte is cut short"),
    "gzip checksum": (pair(flipped(gzip.compress(IMAGES), -6)), "is damaged"),
    "empty file": (pair(b""), "images-idx3-ubyte is empty"),
    "lfs pointer": (pair(b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "web page": (pair(b"\n<!DOCTYPE html><html>"), "web page"),
    "no labels": ({"train-images-idx3-ubyte": IMAGES}, "has no labels beside it"),
    "swapped": (pair(LABELS, IMAGES), "not a set of images"),
    "empty split": (one_npz(x_train=X, y_train=Y, x_test=X[:0], y_test=Y[:0]), r"\[x_test\] is empty"),
    "nan pixel": (one_npz(x=changed(X, (7, 2, 2), np.nan), y=Y), r"\[x\], image 7 has a pixel that is NaN"),
    "stray pixel": (one_npz(x=changed(X / 255, (4, 0, 0), 9), y=Y), "image 4 has pixels from 0 to 9, outside 0..1"),
    "standardised": (one_npz(x=(X - 33.0) / 78, y=Y), "--pixel-max 1 --normalize unit"),
    "nan label": (one_npz(x=X, y=changed(Y, 3, np.nan)), r"\[y\], label 3"),
    "negative label": (one_npz(x=X, y=changed(Y, 5, -1)), "label 5: .*--labels-as"),
    "fractional label": (one_npz(x=X, y=changed(Y, 2, 1.5)), "label 2: the label 1.5 is not a class number"),
    "pickled labels": (one_npz(x=X, y=Y.astype(object)), "pickled"),
    "unknown names": (one_npz(foo=X, bar=Y), r"\[foo\].*x_train"),
    "npz checksum": ({"d.npz": flipped(npz_bytes(x=X, y=Y), 400)}, "is damaged"),
    "nothing": ({"notes.md": "Hello"}, "holds no data: it has only notes.md"),
}


@pytest.mark.parametrize(("files", "message"), BROKEN.values(), ids=BROKEN)
def test_broken_arrays_are_explained(tmp_path, files, message):
    with pytest.raises(JitkitError, match=message):
        _ = load_data(write_files(tmp_path, files)).train.images


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "d.npz"])
def test_reading_makes_no_second_copy(tmp_path, name):
    images, labels = np.full((4000, 64, 64), 200, np.uint8), np.zeros(4000, np.uint8)
    files = {
        "train-images-idx3-ubyte.gz": gzip.compress(idx_bytes(images), 1),
        "train-labels-idx1-ubyte": idx_bytes(labels),
        "d.npz": npz_bytes(x=images, y=labels),
    }
    path = write_files(tmp_path, files) / name
    tracemalloc.start()
    load_data(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert images.nbytes < peak < 1.3 * images.nbytes


@pytest.mark.parametrize("stored", [X[0], X[0].reshape(-1), X[0][..., None], X[:1]], ids=lambda array: str(array.shape))
def test_an_array_may_hold_a_single_image(tmp_path, stored):
    np.save(tmp_path / "one.npy", stored)
    np.testing.assert_array_equal(pixels_of(load_images([tmp_path / "one.npy"])), X[:1, None])


def test_real_mnist_has_its_published_labels_and_mean(shared):
    data = load_data(shared / "data" / "mnist")
    assert (len(data.train), len(data.test)) == (60_000, 10_000)
    assert data.test.labels[:5].tolist() == [7, 2, 1, 0, 4]
    assert data.train.images.pixels.mean() / 255 == pytest.approx(0.1307, abs=1e-4)


def test_a_file_that_expands_too_far_is_refused_before_it_is_unpacked(tmp_path):
    header = gzip.compress(struct.pack(">4I", 0x803, 1024, 1024, 1024))
    write_files(tmp_path, pair(header + gzip.compress(bytes(1 << 20)) * 1024))
    with pytest.raises(JitkitError, match=r"1,073,741,824 bytes.*limits"):
        load_data(tmp_path)


def test_a_file_of_labels_is_never_passed_over(tmp_path):
    np.savez(tmp_path / "both.npz", x=X, y=Y)
    np.save(tmp_path / "corrected.npy", Y[::-1])
    with pytest.raises(JitkitError, match="--labels goes with a file of one array"):
        load_data(tmp_path / "both.npz", labels=tmp_path / "corrected.npy")


def test_a_second_array_for_one_split_is_named_when_left_out(tmp_path, caplog):
    np.savez(tmp_path / "d.npz", x_train=X, y_train=Y, x_val=X, y_val=Y, x_dev=TEST_X, y_dev=TEST_Y)
    assert_holds(load_data(tmp_path / "d.npz").val, X, Y)
    assert "[x_dev]" in caplog.text


def test_a_compressed_copy_is_left_out_without_a_warning(tmp_path, caplog):
    plain = idx_set("{split}-{role}-idx{n}-ubyte")
    load_data(write_files(tmp_path, plain | {f"{name}.gz": gzip.compress(data) for name, data in plain.items()}))
    assert not caplog.text


@pytest.mark.parametrize(
    ("dtype", "brightest", "whites"),
    [("uint8", (255, 1), (255, 255)), ("uint16", (200, 60000), (65535, 65535)), ("float32", (255, 1), (255, 1))],
)
def test_splits_never_differ_in_white_silently(tmp_path, caplog, dtype, brightest, whites):
    train, test = (np.full((2, 5, 5), value, dtype) for value in brightest)
    np.savez(tmp_path / "data.npz", x_train=train, y_train=[0, 1], x_test=test, y_test=[0, 1])
    data = load_data(tmp_path / "data.npz")
    assert (data.train.images.white, data.test.images.white) == whites
    assert f"{whites[0]} in train" in caplog.text
    assert f"{whites[1]} in test" in caplog.text
