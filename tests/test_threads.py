import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import jitkit
from tests.support.samples import DIGITS, bars_split, changed, digits_twin, weights_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_models_answer_rightly_while_one_of_them_is_converted(tmp_path):
    model, plain, x, stop = jitkit.load(DIGITS), digits_twin(), torch.rand(3, 1, 28, 28), threading.Event()
    expected = plain(x)

    def serve():
        calls = 0
        while not stop.wait(0.002):
            for answer in (model(x), plain(x)):
                assert type(answer) is torch.Tensor and torch.allclose(answer, expected, atol=1e-4)
            calls += 1
        return calls

    with ThreadPoolExecutor() as pool:
        serving = pool.submit(serve)
        try:
            saved = [model.save(tmp_path / name, x) for name in ("a.onnx", "b.pt2", "c.pt")]
        finally:
            stop.set()
        assert serving.result() > 10
    torch.testing.assert_close(*(jitkit.load(each.path)(x) for each in saved[:2]), atol=1e-4, rtol=1e-4)


def test_runs_and_a_conversion_beside_each_other_give_what_they_give_alone(tmp_path):
    def trained():
        jitkit.fit(model := jitkit.load(DIGITS), bars_split(80, side=28), epochs=2, batch_size=8, normalize="unit")
        return model

    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(trained) for _ in range(2)]
        converted = pool.submit(jitkit.load(DIGITS).save, tmp_path / "m.pt2", torch.rand(2, 1, 28, 28))
    alone = weights_of(trained())
    assert converted.result().runtime and not any(changed(run.result(), alone) for run in runs)
