"""Two real workers on loopback. Starting a job is the cost, so two jobs serve all the tests."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import worker_script
from mindspore import nn, ops
from support.problems import Holder, relative_error

import boat_ms as boat
from boat_ms._engine.frontend.batch import take_apart
from boat_ms._engine.frontend.trace import UserFunction
from boat_ms.distributed._samples import require_mean


def launch(job, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    programs = Path(sys.executable).parent
    roots = Path(boat.__file__).parents[1], Path(__file__).parents[1]
    environment = os.environ | {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(map(str, roots)),
        "MS_NODE_TIMEOUT": "10" if job == "kill" else "30",  # how long a lost worker is waited for
    }
    options = "--worker_num=2 --local_worker_num=2 --master_addr=127.0.0.1 --join=True"
    command = [programs / "msrun", *options.split(), f"--master_port={port}", f"--log_dir={job}"]
    command += [worker_script.__file__, job, folder]
    with subprocess.Popen(command, cwd=folder, env=environment) as process:
        try:
            return process.wait(900)
        finally:
            process.send_signal(signal.SIGINT)  # if msrun still runs, this makes it end its workers


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("workers")


@pytest.fixture(scope="module")
def killed(folder):
    return launch("kill", folder), sorted(path.name for path in (folder / "broken").iterdir())


@pytest.fixture(scope="module")
def results(folder, killed):
    assert launch("all", folder) == 0
    return [json.loads((folder / f"all-{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("case", worker_script.EQUAL)
def test_uneven_shards_give_the_result_of_one_process(case, results):
    first, second = (each[case.__name__] for each in results)
    assert first == second
    for name, alone in case().items():
        assert relative_error(first[name], alone) < 1e-4, name


@pytest.mark.slow
def test_every_method_and_option_equals_one_process_or_is_refused_there_too(folder):
    assert launch("variants", folder) == 0
    first, second = (json.loads((folder / f"variants-{n}.json").read_text()) for n in range(2))
    assert first == second
    refused = set()
    for name, alone in worker_script.variants().items():
        if isinstance(alone, str):
            assert "cannot be used" in first[name], (name, first[name])
            refused.add(name)
        else:
            assert relative_error(first[name], alone) < 1e-3, name
    assert all(name.endswith("tasks") for name in refused)


@pytest.mark.parametrize(
    ("case", "steps", "ending"),
    [
        ("nan in samples", 0, "NonFiniteError: On worker 1: A NaN or infinity arose in the train"),
        ("nan in a task", 0, "NonFiniteError: On worker 1: A NaN or infinity arose in the train"),
        ("stop", 2, "finished"),
        ("error", 1, "BoatRuntimeError: On worker 1: KeyError"),
        ("ctrl-c", 2, "KeyboardInterrupt"),
        ("inner cancel", 1, "finished"),
        ("sum", 0, "BoatValueError: The inner loss is not a mean"),
        ("other batches", 0, "BoatRuntimeError: The workers were given different batches"),
        ("other parameters", 0, "BoatRuntimeError: The workers' parameters have come apart"),
    ],
)
def test_what_ends_a_step_on_one_worker_ends_it_on_all(case, steps, ending, results):
    first, second = (dict(each[case]) for each in results)
    assert first.pop("ending").startswith(ending)
    assert (second.pop("ending") == "finished") == (ending == "finished")
    assert first == second and first["steps"] == [steps, 2 * steps]
    assert any(first["x"]) == bool(steps)


def test_a_job_ends_when_a_worker_is_killed_and_resumes_exactly(folder, killed, results):
    status, files = killed
    assert status != 0 and not list(folder.glob("kill-*.json"))
    assert [name for name in files if name.endswith("ckpt")] == ["step-00000001.ckpt"]
    for each in results:
        assert each["broken"] == results[0]["unbroken"] | {"taken": 3}
    log = (folder / "broken" / "log.csv").read_text()
    assert log == (folder / "unbroken" / "log.csv").read_text()
    assert [line.split(",")[3] for line in log.splitlines()[1:]] == ["1", "2", "3", "4", "4"]


@pytest.mark.parametrize(
    ("layer", "options", "weigh", "accepted"),
    [
        (lambda: nn.Dropout(p=0.5), {}, ops.sigmoid, True),
        (lambda: nn.BatchNorm1d(3), {"batch_norm": "frozen"}, ops.sigmoid, True),
        (lambda: nn.BatchNorm1d(3), {}, ops.sigmoid, False),
        (nn.Identity, {}, lambda x: ops.exp(x) / ops.exp(x).mean(), False),
    ],
)
def test_only_a_mean_over_samples_is_shared_out(layer, options, weigh, accepted):
    def loss(batch, hyper, model):
        return (weigh(hyper.x[batch[2]]) * (model(batch[0]).sum(1) - batch[1]) ** 2).mean()

    model = nn.SequentialCell(nn.Dense(3, 3), layer()).set_train()
    hyper = Holder(x=np.zeros(1100))
    parameters, mode = (hyper.x, *model.trainable_params()), options.get("batch_norm", "running")
    function = UserFunction(lambda batch: loss(batch, hyper, model), parameters, "the loss", mode)
    with contextlib.nullcontext() if accepted else pytest.raises(ValueError, match="not a mean"):
        require_mean(function, take_apart(worker_script.TRAIN))


def test_alone_there_is_one_worker_and_bad_options_are_refused():
    assert (boat.distributed.rank(), boat.distributed.size()) == (0, 1)
    with pytest.raises(ValueError, match="sharded must be"):
        boat.distributed.DataParallel(sharded="yes")
    model = Holder(w=[1.0])
    with pytest.raises(TypeError, match="DataParallel"):
        boat.InnerOptimizer(model, worker_script.val_loss, nn.SGD([model.w]), parallel=True)
