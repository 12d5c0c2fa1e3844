"""The manual's examples run, its links lead somewhere, and its lists are complete."""

import re
import shlex
import shutil
import struct
from dataclasses import fields
from pathlib import Path

import pytest
from PIL import Image

import jitkit
from jitkit.tasks.kinds import TASKS
from jitkit.training.recipe import Recipe
from tests.support import command_page
from tests.support.drawn_shapes import shapes_folder
from tests.support.samples import DIGITS, bars, onnx_file, run
from tests.support.shapes import drawn, enlarger_file, pairs_folder, segmenter_file
from tests.support.text_samples import write_text_files

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "SECURITY.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in blocks if not code.startswith("# Not run")]


def write_the_readers_files(folder):
    shutil.copy(DIGITS, folder / "model.pt")
    text = "g (float[1, 1, 28, 28] x) => (float[1, 10] y) { f = Flatten(x) y = Gemm(f, w, b) }"
    onnx_file(folder / "model.onnx", text, w=(784, 10), b=(10,))
    images, labels = bars(40, 10, 28)
    (folder / "mnist").mkdir()
    for split in ("train", "t10k"):
        for name, header, tensor in (
            ("images-idx3", (0x803, 40, 28, 28), images),
            ("labels-idx1", (0x801, 40), labels),
        ):
            content = struct.pack(f">{len(header)}I", *header) + tensor.byte().numpy().tobytes()
            (folder / "mnist" / f"{split}-{name}-ubyte").write_bytes(content)
    for i, image in enumerate(images[:20]):
        (pets := folder / "photos" / ("cat", "dog")[i % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0].numpy()).save(pets / f"{i}.png")
    segmenter_file(folder / "segmenter.onnx", 2)
    shutil.copy(ROOT / "fixtures" / "detectors" / "yolov8.onnx", folder / "detector.onnx")
    shapes_folder(folder / "shapes", train=6, test=2)
    enlarger_file(folder / "enlarger.onnx")
    pairs_folder(folder / "streets", drawn, counts=(6, 2))
    pairs_folder(
        folder / "pairs", lambda n: (drawn(n, (16, 16))[0], drawn(n, (32, 32))[0]), ("inputs", "targets"), (4, 1)
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    write_the_readers_files(tmp_path)
    write_text_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("jitkit_converters.onnx.ops.registry.OPERATORS", copied_operators())
    monkeypatch.setattr("jitkit.tasks.kinds.TASKS", tasks := dict(TASKS))
    monkeypatch.setattr("jitkit.tasks.binding.TASKS", tasks)
    names = {"__name__": "builtins"}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        for line in re.findall(r"^jitkit (.*)", code.replace("\\\n", " "), re.MULTILINE) if language == "sh" else ():
            result = run(*shlex.split(line, comments=True))
            assert result.exit_code == 0, f"jitkit {line}\n{result.output}"


def copied_operators():
    """An example registers one, which other tests must not see."""
    from jitkit_converters.onnx.ops import registry

    return dict(registry.OPERATORS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text())
    assert [(file, anchor) for file, anchor in links if anchor not in anchors(page.parent / (file or page.name))] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_page_of_commands_is_current():
    assert command_page.PAGE.read_text() == command_page.page(), "run python -m tools.docs.command_page"


def test_the_reference_has_every_public_name_and_setting():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "reference.md").read_text()))
    assert all(getattr(jitkit, name) for name in jitkit.__all__)
    assert {*jitkit.__all__, *(field.name for field in fields(Recipe))} - words == set()


def test_every_finding_is_documented():
    sources = (path.read_text() for folder in ("jitkit", "converters") for path in (ROOT / folder).rglob("*.py"))
    codes = {code for source in sources for code in re.findall(r'Finding\(\s*"(\w+)"', source)}
    assert codes - set(re.findall(r"`(\w+)`", (ROOT / "docs" / "findings.md").read_text())) == set()
