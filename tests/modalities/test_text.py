import json
import random
import shutil
import signal

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import jitkit
from jitkit.core.state import metadata_of
from jitkit.data.tokenizer import Tokenizer
from jitkit.modalities.options import Options
from jitkit.modalities.text.parts import by_length
from jitkit.tasks.batches import Shard
from jitkit.tasks.binding import bind
from tests.support import text_samples
from tests.support.samples import changed, onnx_file, run, run_json, weights_of
from tests.support.text_samples import WORDS, encoded, encoder_file, sentences, table_file, tokenizer_file

pytestmark = pytest.mark.filterwarnings("ignore:Kept epoch 0", "ignore:The model (starts near|ends at) chance")

NAMES = ("input_ids", "attention_mask", "token_type_ids")
CLASSES = sorted(text_samples.TOPICS)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    text_samples.write_text_files(tmp_path)
    monkeypatch.chdir(tmp_path)


def alone(path, rows, names=NAMES):
    """The first output for each text or pair, from onnxruntime and without padding."""
    session = onnxruntime.InferenceSession(path)
    fed = ({name: x.numpy() for name, x in zip(names, encoded(*row), strict=False)} for row in rows)
    return torch.cat([torch.tensor(session.run(None, each)[0]) for each in fed])


def classifier():
    model = jitkit.load("encoder/model.onnx")
    jitkit.fit(model, "questions", new_head=True, lr=0, epochs=1)
    return model


def test_an_encoder_becomes_a_classifier_that_onnxruntime_runs_at_any_length(tmp_path):
    result = run_json("train", "encoder/model.onnx", "questions", "-o", "t.onnx", "--new-head", "--report", "r.html")
    texts, topics = zip(*sentences(18, 1), strict=True)
    scores, labels = alone("t.onnx", zip(texts)), torch.tensor([*map(CLASSES.index, topics)])
    assert result["accuracy"] == pytest.approx((scores.argmax(1) == labels).float().mean().item())
    assert result["accuracy"] > 0.8
    assert run_json("eval", "t.onnx", "questions")["loss"] == pytest.approx(
        functional.cross_entropy(scores, labels).item(), abs=1e-5
    )
    (tmp_path / "new.txt").write_text("\n".join(texts))
    for given in (list(texts), "questions/test.csv", "new.txt"):
        predictions = jitkit.predict("t.onnx", given)
        assert [each.name for each in predictions] == [CLASSES[i] for i in scores.argmax(1)]
        assert [each.score for each in predictions] == pytest.approx(scores.softmax(1).amax(1).tolist(), 1e-4)


def test_texts_and_files_do_not_mix(tmp_path):
    with pytest.raises(jitkit.JitkitError, match="no file called 'typo'"):
        jitkit.preprocess("encoder/model.onnx", [tmp_path / "pairs.csv", "typo"])


def test_a_pair_is_matched_by_name_and_gives_values(tmp_path):
    run_json("train", "encoder/model.onnx", "pairs.csv", "-o", "t.onnx", "--new-head", "--epochs", 1)
    pairs = [("my card", "the fee is not cash"), ("why login", "pin")]
    table_file(tmp_path / "new.csv", ["second", "note", "first"], [(b, "a b c", a) for a, b in pairs])
    for given in (pairs, "new.csv"):
        values = [each.values[0] for each in jitkit.predict("t.onnx", given)]
        assert values == pytest.approx(alone("t.onnx", pairs)[:, 0].tolist(), abs=1e-5)
    with pytest.raises(jitkit.JitkitError, match="as many texts"):
        jitkit.predict("t.onnx", "questions/test.csv")


@pytest.mark.parametrize("names", [("ids", "input_mask", "segment_ids"), ("u", "b", "a"), ("u", "a", "b")])
def test_inputs_are_filled_by_name_or_else_by_what_hides_padding(tmp_path, names):
    model = jitkit.load(encoder_file(tmp_path / "encoder" / "other.onnx", names))
    inputs = jitkit.preprocess(model, [("My card", "fee"), ("pin", "zzz")])
    given = dict(zip((spec.name for spec in model.signature.inputs), inputs, strict=True))
    assert [given[name].tolist() for name in names] == [
        [[2, WORDS.index("my"), 4, 3, WORDS.index("fee"), 3], [2, 5, 3, 1, 3, 0]],
        [[1] * 6, [1] * 5 + [0]],
        [[0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 0]],
    ]


def test_a_model_without_a_mask_gets_no_padding(tmp_path):
    text = "g (int64[N, T] ids) => (float[N, 3] y) { e = Gather(t, ids) y = ReduceMean<axes = [1], keepdims = 0>(e) }"
    path = onnx_file(tmp_path / "encoder" / "bag.onnx", text, t=(len(WORDS), 3))
    texts = [text for text, _ in sentences(9)]
    expected = alone(path, zip(texts), ["ids"]).softmax(1).amax(1).tolist()
    assert [each.score for each in jitkit.predict(path, texts, task="classification")] == pytest.approx(expected, 1e-5)


def test_cut_rows_are_counted_and_lengths_stay_within_the_model(tmp_path):
    with pytest.warns(UserWarning, match="1 of the 2 rows .* cut at 4 tokens.*longest has 7"):
        ids, *_ = jitkit.preprocess("encoder/model.onnx", ["card pin chip cash refund", "fee"], max_length=4)
    assert ids.tolist() == [[2, 4, 5, 3], [2, WORDS.index("fee"), 3, 0]]
    with pytest.warns(UserWarning, match="cut at 128 tokens"):
        assert jitkit.preprocess("encoder/model.onnx", ["card " * 300])[0].shape == (1, 128)
    for length, message in ((200, "at most 128"), (2, "no room")):
        with pytest.raises(jitkit.JitkitError, match=message):
            jitkit.preprocess("encoder/model.onnx", ["card"], max_length=length)
    fixed = encoder_file(tmp_path / "encoder" / "fixed.onnx", length=6)
    assert jitkit.preprocess(fixed, ["card"])[1].tolist() == [[1, 1, 1, 0, 0, 0]]


def test_another_tokenizer_is_never_overwritten_and_is_noticed(tmp_path):
    other = tokenizer_file(tmp_path / "tokenizer.json", [*WORDS[:4], *WORDS[:3:-1]])
    model, before = classifier(), other.read_bytes()
    model.save("t.onnx")
    assert other.read_bytes() == before
    assert metadata_of(jitkit.load("t.onnx")).input_settings["tokenizer"] == "t.tokenizer.json"
    expected = jitkit.evaluate(model, "questions").loss
    own = tmp_path / "t.tokenizer.json"
    own.write_text(json.dumps(json.loads(own.read_text()), indent=2, sort_keys=True))
    assert jitkit.evaluate("t.onnx", "questions").loss == pytest.approx(expected, 1e-5)
    with pytest.warns(UserWarning, match="different tokenizer"):
        jitkit.evaluate("t.onnx", "questions", tokenizer=other)
    tokenizer_file(own, normalizer=None)
    result = run("eval", "t.onnx", "questions")
    assert result.exit_code == 1 and "different tokenizer" in result.stderr


@pytest.mark.parametrize("flags", [[], ["--dtype", "float16"]])
def test_the_tokenizer_follows_a_conversion(tmp_path, flags):
    classifier().save("t.onnx")
    (tmp_path / "far" / "away").mkdir(parents=True)
    run_json("convert", "t.onnx", "far/away/c.onnx", *flags)
    assert (tmp_path / "far/away/tokenizer.json").read_bytes() == (tmp_path / "encoder/tokenizer.json").read_bytes()


def test_a_missing_or_foreign_tokenizer_is_named(tmp_path):
    large = tokenizer_file(tmp_path / "large.json", [*WORDS, *"bcdefgh"])
    with pytest.raises(jitkit.JitkitError, match=r"more than model\.onnx knows"):
        jitkit.preprocess("encoder/model.onnx", ["card"], tokenizer=large)
    (tmp_path / "encoder" / "tokenizer.json").unlink()
    assert "--tokenizer FILE" in run("eval", "encoder/model.onnx", "questions").stderr


def test_berts_vocabulary_serves_as_a_tokenizer(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join([*WORDS[:-2], "##s", "!"]) + "\n")
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    ids, *_ = jitkit.preprocess("encoder/model.onnx", ["Cärds!"], tokenizer=tmp_path)
    assert ids.tolist() == [[2, 4, len(WORDS) - 2, len(WORDS) - 1, 3]]


def test_a_damaged_tokenizer_gives_tokens_or_a_refusal(tmp_path):
    draw, sound, outcomes = random.Random(0), (tmp_path / "encoder" / "tokenizer.json").read_text(), set()
    for _ in range(150):
        stored = holder = json.loads(sound) | {"truncation": {}, "padding": {}}
        while isinstance(inner := holder[key := draw.choice([*holder])], dict) and inner and draw.random() < 0.7:
            holder = inner
        holder[key] = draw.choice([None, -1, 2**40, "x", [], {}, [1], {"type": "x"}])
        try:
            Tokenizer(json.dumps(stored).encode()[: draw.choice([None] * 9 + [99])], "t").encode(["a card zz"], 3)
            outcomes.add("read")
        except jitkit.JitkitError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_a_step_in_parts_is_the_step_on_the_padded_batch():
    model, twin, (texts, topics) = classifier(), classifier(), zip(*sentences(48), strict=True)
    rows, weights = [], torch.tensor([1.0, 2.0, 5.0])
    model.register_forward_pre_hook(lambda module, inputs: rows.append(len(inputs[0])) if module.training else None)
    settings = {"optimizer": "sgd", "momentum": 0.0, "lr": 0.5, "batch_size": 48, "val_fraction": 0, "epochs": 1}
    jitkit.fit(model, "questions", class_weights=weights.tolist(), **settings)
    assert max(rows) < 48
    inputs = [nn.utils.rnn.pad_sequence([encoded(text)[i][0] for text in texts], batch_first=True) for i in range(3)]
    functional.cross_entropy(twin(*inputs)[0], torch.tensor([*map(CLASSES.index, topics)]), weights).backward()
    torch.optim.SGD(twin.parameters(), 0.5).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_processes_share_a_batch_in_parts_and_each_counts_the_whole_once():
    model = classifier()
    binding, [split] = bind(model, [jitkit.load_data("questions").train], Options(), jitkit.Progress())
    shares = [next(binding.batches(split, model, 48, Shard(rank, 2)).in_parts(seed=1)) for rank in range(2)]
    assert max(map(len, shares)) > 1
    assert torch.cat([part.positions for share in shares for part in share]).sort().values.tolist() == [*range(48)]
    assert [sum(binding.task.weight(part.whole) for part in share) for share in shares] == [48, 48]


def test_parts_hold_every_row_once_and_never_add_padding():
    for count in (1, 2, 16, 300):
        lengths = torch.rand(count).pow(4).mul(500).long() + 1
        parts = by_length(lengths, "cpu")
        assert torch.cat(parts).sort().values.tolist() == [*range(count)]
        assert max(len(part) * lengths[part].max() for part in parts) <= 4096
    assert [part.tolist() for part in by_length(torch.tensor([90, 5, 6, 5]), "cpu")] == [[1, 3, 2], [0]]


def test_a_loss_of_the_users_own_sees_whole_batches():
    sizes = set()
    loss = lambda outputs, labels: sizes.add(len(labels)) or functional.cross_entropy(outputs[0], labels)  # noqa: E731
    jitkit.fit(classifier(), "questions", loss=loss, lr=0.1, batch_size=24, val_fraction=0, epochs=1)
    assert sizes == {24}


class StopAt(jitkit.Progress):
    def step(self, epoch, done, total):
        if (epoch, done) == (2, 1):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("settings", [{"accumulate": 2}, {"head_only": True}, {"lora": 2}])
def test_a_run_on_text_resumes_to_the_same_bits(settings):
    def fit(**more):
        jitkit.fit(model := jitkit.load("encoder/model.onnx"), "questions", new_head=True, epochs=3, **settings, **more)
        return model

    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint_dir="state", progress=StopAt())
    assert not changed(fit(checkpoint_dir="state", resume=True), weights_of(fit()))


def test_a_head_alone_trains_on_cached_features_as_it_does_without(tmp_path):
    cached, plain, settings = classifier(), classifier(), {"head_only": True, "lr": 0.05, "epochs": 3}
    jitkit.fit(cached, "questions", checkpoint_dir="state", **settings)
    jitkit.fit(plain, "questions", fast=False, **settings)
    assert b"frozen layers cached for training" in (tmp_path / "state" / "checkpoint.safetensors").read_bytes()
    torch.testing.assert_close(cached.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("pool", ["mean", "cls"])
def test_rescued_weights_bring_their_attached_head(tmp_path, monkeypatch, pool):
    train = ["train", "encoder/model.onnx", "questions", "--new-head", "--pool", pool, "--epochs", 1, "-o"]
    run_json(*train, "expected.onnx")
    with monkeypatch.context() as patch:
        patch.setattr("jitkit.training.tuning.save", lambda *_: shutil.copy("absent", "full"))
        advice = run(*train, "t.onnx").stderr
    run_json(*advice[advice.rindex("jitkit convert") :].split()[1:])
    rows = [("my card is not a pin",), ("fee",)]
    assert torch.equal(alone("t.onnx", rows), alone("expected.onnx", rows))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = jitkit.load("encoder/model.onnx")

    def pooled(self, ids, mask):
        return (self.encoder(ids, mask, ids * 0) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def forward(self, a, a_mask, b, b_mask):
        return (self.pooled(a, a_mask) * self.pooled(b, b_mask)).sum(1)


def test_the_lengths_of_a_saved_wrapper_stay_free():
    model, (ids, mask, _), (long, long_mask, _) = Towers(), encoded("my card"), encoded("the fee is not a refund")
    jitkit.save(model, "w.onnx", (ids, mask, ids, mask))
    given = {"a": ids[:, :3], "a_mask": mask[:, :3], "b": long, "b_mask": long_mask}
    [actual] = onnxruntime.InferenceSession("w.onnx").run(None, {name: x.numpy() for name, x in given.items()})
    torch.testing.assert_close(torch.tensor(actual), model(**given))


@pytest.mark.filterwarnings("ignore:To take a head")
def test_a_rebuilt_encoder_takes_a_head_and_any_length():
    jitkit.save(jitkit.load("encoder/model.onnx"), "encoder/model.pt")
    model = jitkit.load("encoder/model.pt")
    jitkit.fit(model, "questions", new_head=True, epochs=1)
    model.save("t.pt")
    inputs, tuned = encoded("my card " * 20), jitkit.load("t.pt")
    padded = [functional.pad(x, (0, 5)) for x in inputs]
    torch.testing.assert_close(tuned(*padded), model(*inputs))
    model.save("t.safetensors")
    jitkit.load_weights(original := jitkit.load("encoder/model.pt"), "t.safetensors")
    torch.testing.assert_close(original(*inputs), model(*inputs))


def test_an_empty_text_and_a_sentence_taken_for_a_header_are_named(tmp_path):
    model = classifier()
    with pytest.warns(UserWarning, match="empty in 1 row.*line 3"):
        jitkit.predict(model, table_file(tmp_path / "gap.csv", ["id", "text"], [(1, "fee"), (2, "")]))
    with pytest.warns(UserWarning, match="--no-header"):
        jitkit.predict(model, bare := table_file(tmp_path / "bare.csv", ["where is my card"], [["why the fee"]]))
    assert len(jitkit.predict(model, bare, header=False)) == 2
