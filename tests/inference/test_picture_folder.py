from PIL import Image

from jitkit.inference.picture_folder import PictureFolder


def test_pictures_stay_in_the_folder_and_spare_inputs_and_each_other(tmp_path):
    out, picture = tmp_path / "out", Image.new("L", (2, 2), 7)
    files = [tmp_path / name for name in ("a/x.jpg", "b/X.png", "b/x-2.png", "out/in.png", "a/..\\up.png")]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(b"input")
    folder = PictureFolder(out, [*map(str, files), "../../set.npz, image 3", "..", "é" * 300])
    for position in range(8):
        folder.write(position, picture)
    names = ["x", "X-3", "x-2", "in-2", "_up", "set-npz-image-3", "image", "é" * 100]
    assert folder.paths == [out / f"{name}.png" for name in names]
    assert all(Image.open(path).getpixel((0, 0)) == 7 for path in folder.paths)
    assert all(file.read_bytes() == b"input" for file in files)
