import random

import numpy as np
import pytest
import torch
from PIL import Image

from jitkit import JitkitError, load_data, load_images
from tests.support.data_samples import picture_bytes, pixels_of, sample, write_files

X, _ = sample(4)
PNG = picture_bytes(X[0])
TABLE = "file,label\na.png,cat\nb.png,dog\nc.png,dog\nd.png,cat\n"
PETS = {"a": "cat", "b": "dog", "c": "dog", "d": "cat"}


def pictures(*names):
    return {f"{name}.png": PNG for name in names}


def labels_of(split):
    """By the stem of each file."""
    stems = [split.locate(position).rsplit("/", 1)[1].removesuffix(".png") for position in range(len(split))]
    if split.labels.dim() > 1:
        names = [[name for name, on in zip(split.classes, row, strict=True) if on] for row in split.labels.tolist()]
    else:
        names = [split.classes[label] if split.classes else label for label in split.labels.tolist()]
    return dict(zip(stems, names, strict=True))


FOUR = pictures(*(f"images/{name}" for name in "abcd"))
TAGS = {"a": ["cat"], "b": ["cat", "dog"], "c": ["dog"], "d": []}
LAYOUTS = {
    "labels.csv": (FOUR | {"labels.csv": TABLE}, PETS),
    "beside the images": (pictures(*"abcd") | {"train.csv": TABLE}, PETS),
    "no suffixes": (FOUR | {"l.csv": "id,breed\na,cat\nb,dog\nc,dog\nd,cat\n"}, PETS),
    "no header": (FOUR | {"l.txt": TABLE.split("\n", 1)[1].replace(",", " ")}, PETS),
    "a title, semicolons": (FOUR | {"l.csv": "My pets\n\n" + TABLE.replace(",", ";").replace("png", "PNG")}, PETS),
    "windows paths": (FOUR | {"l.csv": TABLE.replace("\n", "\nC:\\old\\images\\", 4)}, PETS),
    "an index": (FOUR | {"l.csv": ",file,breed\n0,a,cat\n1,b,dog\n2,c,dog\n3,d,cat\n"}, PETS),
    "number and name": (FOUR | {"l.csv": "file,class_id,class_name\na,7,cat\nb,2,dog\nc,2,dog\nd,7,cat\n"}, PETS),
    "parts": (pictures("part_1/a", "part_1/b", "part_2/c", "part_2/d") | {"meta.csv": TABLE}, PETS),
    "any folders": (pictures("x/a", "x/b", "y/c", "y/d") | {"meta.csv": TABLE}, PETS),
    "one-hot": (
        FOUR | {"images/_classes.csv": "filename, cat, dog\na.png, 1, 0\nb.png, 0, 1\nc.png, 0, 1\nd.png, 1, 0"},
        PETS,
    ),
    "numbers": (
        pictures("007", "012", "013") | {"l.csv": "id,label\n7,1\n12,0\n13,1\n"},
        {"007": 1, "012": 0, "013": 1},
    ),
    "tags": (FOUR | {"l.csv": "image_name,tags\na,cat\nb,cat dog\nc,dog\nd,\n"}, TAGS),
    "columns of tags": (FOUR | {"l.csv": "file,cat,dog\na,1,0\nb,1,1\nc,0,1\nd,0,0\n"}, TAGS),
    "names with spaces": (
        FOUR | {"l.csv": TABLE.replace("dog", "great dane")},
        PETS | dict.fromkeys("bc", "great dane"),
    ),
    "file names": (
        pictures("train/cat.0", "train/cat.1", "train/dog.0", "test1/1"),
        {"cat.0": "cat", "cat.1": "cat", "dog.0": "dog"},
    ),
    "parts with classes": (pictures("part_1/cat/a", "part_1/dog/b", "part_2/dog/c", "part_2/cat/d"), PETS),
    "two spellings": (pictures("cat/a", "dog/b", "dog/c", "Dog/e", "cat/d"), PETS | {"e": "dog"}),
    "an unlabelled test": (
        pictures(*(f"train/{c}/{n}" for n, c in PETS.items()), "test/unknown/e", "val/images/f"),
        PETS,
    ),
    "a table of notes": (
        pictures(*(f"{c}/{n}" for n, c in PETS.items())) | {"m.csv": "file,by\na,Al\nb,Al\nc,Bo\nd,Cy"},
        PETS,
    ),
}


@pytest.mark.parametrize(("files", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_labels_are_found(tmp_path, files, expected):
    data = load_data(write_files(tmp_path, files))
    assert (labels_of(data.train), data.val, data.test) == (expected, None, None)


SPLIT = {
    "splits in classes": pictures("cat/train/1", "dog/train/2", "dog/test/1"),
    "the same names": pictures("train/1", "train/2", "test/1")
    | {"train.csv": "id,label\n1.png,cat\n2.png,dog", "test.csv": "id,label\n1.png,dog"},
    "a table in each": pictures("train/1", "train/2", "test/1")
    | {
        "train/_classes.csv": "filename,cat,dog\n1.png,1,0\n2.png,0,1",
        "test/_classes.csv": "filename,dog,cat\n1.png,1,0",
    },
    "a column": pictures("a/1", "a/2", "b/1")
    | {"l.csv": "path,set,y\na/1.png,train,cat\na/2.png,train,dog\nb/1.png,test,dog"},
    "folders and a table": pictures("train/cat/1", "train/dog/2", "test/images/1") | {"test/l.txt": "1.png\tdog\t0\t9"},
}


@pytest.mark.parametrize("files", SPLIT.values(), ids=SPLIT)
def test_splits_are_found(tmp_path, files):
    data = load_data(write_files(tmp_path, files))
    assert (labels_of(data.train), labels_of(data.test)) == ({"1": "cat", "2": "dog"}, {"1": "dog"})


def test_kaggles_unlabelled_tables_give_no_test_split(tmp_path):
    others = {"test.csv": "file\ne.png\n", "sample_submission.csv": "file,label\ne.png,cat\n", "test/e.png": PNG}
    data = load_data(write_files(tmp_path, FOUR | {"train.csv": TABLE} | others))
    assert (labels_of(data.train), data.test) == (PETS, None)


REFUSED = {
    "no table": (FOUR, "--labels FILE"),
    "train and test1": (pictures("train/1", "train/2", "test1/3"), "have no labels"),
    "parts": (pictures("part_1/a", "part_2/b"), "have no labels"),
    "renditions": (pictures("color/a", "grayscale/a"), "--labels-as names"),
    "versions": (pictures("lab/cat/a", "lab/dog/b", "field/cat/a", "field/dog/b"), "--labels-as names"),
    "cameras": (pictures("IMG_1", "IMG_2", "DSC_1", "DSC_2"), "have no labels"),
    "two columns": (FOUR | {"l.csv": "file,kind,sex\na,cat,m\nb,dog,f\n"}, "--label-column"),
    "missing files": (FOUR | {"l.csv": TABLE + "e.png,cat\nf.png,cat\n"}, r"e.png \(line 6\).*f.png.*--skip-damaged"),
    "boxes": (FOUR | {"l.csv": "filename,class,xmin\na.png,cat,3\n"}, "boxes"),
    "one name twice": (pictures("part1/a", "part2/a") | {"l.csv": "file,label\na.png,cat\n"}, "could be any of"),
}


@pytest.mark.parametrize(("files", "message"), REFUSED.values(), ids=REFUSED)
def test_what_is_unsure_is_refused(tmp_path, files, message):
    with pytest.raises(JitkitError, match=message):
        load_data(write_files(tmp_path, files))


def test_the_named_flags_settle_it(tmp_path):
    write_files(tmp_path, pictures("x/color/a", "x/grayscale/b") | {"l.csv": "file,kind,sex\na,cat,m\nb,dog,f\n"})
    assert load_data(tmp_path / "x", labels_as="names").train.classes == ("color", "grayscale")
    assert labels_of(load_data(tmp_path / "x", labels=tmp_path / "l.csv", label_column="sex").train) == {
        "a": "m",
        "b": "f",
    }


@pytest.mark.parametrize("stream", [False, True])
def test_damaged_files_are_named_together_and_can_be_skipped(tmp_path, caplog, stream):
    bad = {"train/cat/0.png": PNG[:50], "train/dog/x.jpg": "<html>", "test/cat/y.png": b""}
    write_files(tmp_path, pictures("train/cat/a", "train/dog/b", "test/dog/c") | bad)
    with pytest.raises(JitkitError, match=r"(?s)0\.png.*x\.jpg.*y\.png.*--skip-damaged"):
        load_data(tmp_path, stream=stream)
    data = load_data(tmp_path, stream=stream, skip_damaged=True)
    assert (labels_of(data.train), labels_of(data.test)) == ({"a": "cat", "b": "dog"}, {"c": "dog"})
    assert all(name in caplog.text for name in bad)


WIDE = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10


def turned(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    return picture_bytes(Image.fromarray(WIDE).transpose(Image.Transpose.ROTATE_90), kind, exif=exif)


AWKWARD = {
    "turned.tif": turned("TIFF"),
    "turned.png": turned("PNG"),
    "bad exif.png": picture_bytes(WIDE, exif=b"Exif\0\0not a TIFF header"),
    "bad exif.webp": picture_bytes(WIDE, "WEBP", lossless=True, exif=b"II*\0\xff\xff\xff\x7f"),
    "32 bits.tif": picture_bytes(WIDE.astype(np.int32), "TIFF"),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_files_read_as_a_viewer_shows_them(tmp_path, name, stream):
    images = load_images(write_files(tmp_path, {name: AWKWARD[name]}), stream=stream)
    assert images.sizes(torch.arange(1)).tolist() == [[4, 6]]
    np.testing.assert_allclose(pixels_of(images, (1, 4, 6))[0, 0], WIDE)


@pytest.mark.parametrize("cells", [["$1200.5", "$7", "$80", "$9.25"], ["1.200,5", "7", "80", "9,25"]])
def test_quantities_in_a_table_of_files_may_be_spelled_as_in_any_table(tmp_path, cells):
    table = "file;price\n" + "".join(f"{name};{cell}\n" for name, cell in zip("abcd", cells, strict=True))
    split = load_data(write_files(tmp_path, FOUR | {"l.csv": table})).train
    assert split.labels.tolist() == [[1200.5], [7], [80], [9.25]]


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_spellings_gives_each_image_its_label(tmp_path, seed):
    pick = random.Random(seed).choice
    labels = {f"p{n}": ["cat", "great dane", "bär"][n % 3] for n in range(pick([4, 9]))}
    place, suffix, quote = pick(["", "images/", "C:\\images\\"]), pick(["", ".png", ".PNG"]), pick(["", '"'])
    rows = [pick([["file", "label"], ["Image", "Breed"]]), *([place + n + suffix, labels[n]] for n in labels)]
    step, delimiter = pick([1, -1]), pick(",;\t|")
    lines = [delimiter.join(quote + cell + quote for cell in row[::step]) for row in rows]
    lines.insert(pick([0, 2, len(lines)]), pick(["", delimiter]))
    table = pick(["\n", "\r\n"]).join(pick([[], ["My pets"]]) + lines).encode(pick(["utf-8-sig", "utf-16", "cp1252"]))
    write_files(tmp_path, pictures(*(f"images/{name}" for name in labels)) | {"l.csv": table})
    assert labels_of(load_data(tmp_path).train) == labels


def test_a_comma_that_may_set_off_thousands_is_not_guessed(tmp_path):
    write_files(tmp_path, FOUR | {"l.csv": 'file,price\na,"1,200"\nb,"2,500"\nc,"3,100"\nd,900\n'})
    with pytest.raises(JitkitError, match=r"line 2.*--decimal"):
        load_data(tmp_path)
    assert load_data(tmp_path, decimal="point", labels_as="values").train.labels[:, 0].tolist() == [
        1200,
        2500,
        3100,
        900,
    ]


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_streamed_file_that_is_cut_short_is_named_at_once(tmp_path, kind):
    whole = picture_bytes(np.random.default_rng(0).integers(0, 256, (40, 40), np.uint8), kind)
    write_files(tmp_path, {f"{n % 2}/{n}.{kind}": whole + b"trailer" * 9 * (n % 3) for n in range(200)})
    write_files(tmp_path, {f"0/cut.{kind}": whole[:-200]})
    with pytest.raises(JitkitError, match=r"^\S*cut\S* cannot be decoded.*\nTo leave out it"):
        load_data(tmp_path, stream=True)
