"""Runs model files in one runtime, in an environment without jitkit: foreign_worker.py RUNTIME FILE...

Beside each file lies an .npz with its input `x` and the expected output `y`. Prints the runtime's version, and then
for each file its largest error as a share of the largest output, or why it has none.
"""

import importlib
import json
import os
import sys

import numpy as np


def run(package, path, x):
    if package.__name__ == "cv2":
        net = package.dnn.readNetFromONNX(path)
        net.setInput(x)
        return net.forward()
    if package.__name__ == "openvino":
        return package.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0]
    if package.__name__ == "onnxruntime":
        session = package.InferenceSession(path, providers=["CPUExecutionProvider"])
        return session.run(None, {session.get_inputs()[0].name: x})[0]
    return package.jit.load(path)(package.from_numpy(x)).detach().numpy()


def outcome(package, path):
    stored = np.load(path + ".npz")
    try:
        y = run(package, path, stored["x"]).reshape(stored["y"].shape)
    except Exception as error:
        return " ".join(str(error).split())[-300:]
    return float(np.abs(y - stored["y"]).max() / np.abs(stored["y"]).max())


def main(runtime, *paths):
    package = importlib.import_module(runtime)
    print(json.dumps(package.__version__), flush=True)
    for path in paths:
        if not os.fork():  # A runtime may crash.
            print(json.dumps(outcome(package, path)), flush=True)
            os._exit(0)
        if os.wait()[1]:
            print(json.dumps("crashed"), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
