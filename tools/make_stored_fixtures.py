"""Write a sample of the present version of each format that jitkit stores: its record, and a checkpoint.

    python -m tools.make_stored_fixtures

Samples that exist are never replaced: they stand for what users already have.
"""

import shutil
import tempfile
from pathlib import Path

import jitkit
from jitkit import record
from jitkit.training import checkpoint
from tests.samples import bars_file, mlp_file

FOLDER = Path(__file__).parent.parent / "fixtures" / "stored"
SETTINGS = {"epochs": 2, "batch_size": 16, "lr": 0.01, "schedule": "cosine", "normalize": "mnist"}


def main():
    FOLDER.mkdir(exist_ok=True)
    if not (FOLDER / "start.onnx").exists():
        mlp_file(FOLDER / "start.onnx")
        bars_file(FOLDER / "bars.npz", 60, names=["a", "b", "c", "d"])
    model = jitkit.load(FOLDER / "start.onnx")
    with tempfile.TemporaryDirectory() as state:

        def keep_the_first(epoch):
            sample = FOLDER / f"checkpoint-{checkpoint.VERSION}.safetensors"
            if not sample.exists():
                shutil.copyfile(Path(state, checkpoint.FILE_NAME), sample)

        jitkit.fit(model, FOLDER / "bars.npz", checkpoint_dir=state, callback=keep_the_first, **SETTINGS)
    for suffix in ("onnx", "pt"):
        if not (sample := FOLDER / f"record-{record.VERSION}.{suffix}").exists():
            model.save(sample)


if __name__ == "__main__":
    main()
