import gzip
import io
import json
import shutil

import huggingface_hub
import onnx
import pytest
import torch
from huggingface_hub import errors

import jitkit
from tests.support.samples import DIGITS, bars_file, mlp_file, run_json
from tests.support.text_samples import WORDS, encoded, encoder_file, tokenizer_file, write_text_files

X = torch.rand(2, 1, 28, 28)


def with_side_file(path):
    onnx.save(onnx.load(mlp_file(path)), path, save_as_external_data=True, location="weights.bin")
    return path


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The folder of the repository some/model. Only what is asked for reaches the cache."""
    (remote := tmp_path / "remote" / "onnx").mkdir(parents=True)

    def download(repo, file, revision=None):
        if repo != "some/model" or not (remote.parent / file).is_file():
            raise errors.LocalEntryNotFoundError(file)
        (cached := tmp_path / (revision or "main") / file).parent.mkdir(parents=True, exist_ok=True)
        return str(shutil.copy(remote.parent / file, cached))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with_side_file(remote / "model.onnx")
    return remote.parent


@pytest.mark.parametrize("wrap", [bytes, bytearray, memoryview, io.BytesIO])
def test_bytes_load_and_save(wrap, tmp_path):
    model = jitkit.load(wrap(DIGITS.read_bytes()))
    model.save(tmp_path / "again.pt")
    assert torch.equal(jitkit.load(tmp_path / "again.pt")(X), jitkit.load(DIGITS)(X))


def test_a_file_is_read_from_where_it_stands(tmp_path):
    (tmp_path / "joined").write_bytes(b"header" + DIGITS.read_bytes())
    (tmp_path / "packed").write_bytes(gzip.compress(DIGITS.read_bytes()))
    with (tmp_path / "joined").open("rb") as joined, gzip.open(tmp_path / "packed") as packed:
        joined.seek(6)
        assert torch.equal(jitkit.load(joined)(X), jitkit.load(packed)(X))


def test_an_open_file_has_its_side_file_and_bytes_say_that_they_do_not(tmp_path):
    path = with_side_file(tmp_path / "m.onnx")
    with path.open("rb") as file:
        assert torch.equal(jitkit.load(file).w1, jitkit.load(path).w1)
    with pytest.raises(jitkit.JitkitError, match=r"The given model keeps .*weights.bin.*\nBytes have no side files"):
        jitkit.load(path.read_bytes())


def test_what_holds_no_model_is_refused_by_its_cause():
    (written := io.BytesIO()).write(b"x")
    for source, message in ((b"", "is empty"), (written, r"seek\(0\)"), (io.StringIO(), "as text"), (3, "not a int")):
        with pytest.raises(jitkit.JitkitError, match=message):
            jitkit.load(source)


def test_a_hub_name_brings_its_side_file_and_configuration(hub, tmp_path):
    (hub / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5], "image_std": [0.5]}))
    name, data = "hf://some/model/onnx/model.onnx", bars_file(tmp_path / "d.npz")
    assert torch.equal(jitkit.load(name).w1, jitkit.load(hub / "onnx" / "model.onnx").w1)
    assert run_json("eval", name, data)["normalization"] == jitkit.evaluate(name, data).normalization == "signed"
    assert run_json("convert", name, tmp_path / "own.onnx")["max_abs_diff"] < 1e-5
    assert run_json("compare", "hf://some/model@v2/onnx/model.onnx", tmp_path / "own.onnx")["ok"]
    assert (tmp_path / "v2" / "onnx" / "weights.bin").exists() and run_json("inspect", name)["format"] == "onnx"
    assert run_json("bench", name, "--seconds", 0)["results"][0]["model"] == name


def test_a_hub_name_that_leads_nowhere_is_refused(hub):
    (hub / "onnx" / "weights.bin").unlink()
    for name, message in (("some/model", "names no file"), ("some/model/onnx/model.onnx", "fetch .*onnx/weights.bin")):
        with pytest.raises(jitkit.JitkitError, match=message):
            jitkit.load(f"hf://{name}")
    assert "Cannot fetch hf://other/model/m.onnx" in run_json("inspect", "hf://other/model/m.onnx", status=1)["error"]


def test_a_hub_name_brings_a_vocabulary(hub):
    encoder_file(hub / "onnx" / "text.onnx")
    (hub / "vocab.txt").write_text("\n".join(WORDS))
    (hub / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": True}))
    ids = jitkit.preprocess(jitkit.load("hf://some/model/onnx/text.onnx"), ["my card"], input_kind="text")[0]
    assert ids.tolist() == encoded("my card")[0].tolist()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_hub_name_brings_the_tokenizer_that_the_record_names(hub, tmp_path):
    write_text_files(tmp_path)
    tokenizer_file(hub / "tokenizer.json", [*WORDS, "another"])
    source, questions = tmp_path / "encoder" / "model.onnx", tmp_path / "questions"
    trained = run_json("train", source, questions, "-o", hub / "tuned.onnx", "--new-head", "--epochs", 1)
    (hub / "tuned.onnx").rename(hub / "renamed.onnx")
    assert run_json("eval", "hf://some/model/renamed.onnx", questions)["accuracy"] == trained["accuracy"]
    assert (tmp_path / "main" / "tuned.tokenizer.json").exists()
