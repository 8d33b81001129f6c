"""The process that runs trials. MindSpore can crash in one, so the report is written elsewhere.

It reads a request from standard input, and answers with a line of JSON for the device and then one
for each trial.
"""

from __future__ import annotations

import faulthandler
import json
import os
import sys

import mindspore as ms

from boat_ms._cli.doctor import steps
from boat_ms._cli.doctor.matrix import Layer
from boat_ms._cli.doctor.trial import Trial
from boat_ms._mindspore import compiler

_SECONDS_PER_TRIAL = 300


def _verdict(layer: Layer, column: str) -> tuple[str, str]:
    try:
        if column == "step":
            return steps.TRIALS[layer.call]()
        trial = Trial(layer)
        return trial.ours() if column == "ours" else trial.stock(jit=column == "jit"), ""
    except Exception as error:
        return "raises", compiler.summary(error)


def main() -> None:
    request = json.load(sys.stdin)
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever MindSpore prints must stay out of the answers
    try:
        if request["device"] is not None:
            ms.set_device(request["device"])
        (ms.Tensor([1.0]) + 1).asnumpy()
    except (RuntimeError, ValueError) as error:
        print(json.dumps([None, compiler.summary(error)]), file=answers)
        return
    print(json.dumps([ms.get_context("device_target"), ""]), file=answers)
    for (call, shape, cell), column in request["trials"]:
        faulthandler.dump_traceback_later(_SECONDS_PER_TRIAL, exit=True)
        print(json.dumps(_verdict(Layer(call, tuple(shape), cell), column)), file=answers)


if __name__ == "__main__":
    main()
