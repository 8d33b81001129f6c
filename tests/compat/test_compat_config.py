"""Reading configurations, the registry and the module paths."""

import importlib
import json

import pytest
from support.compat import Program, loss_config

import boat_ms as boat
from boat_ms import methods
from boat_ms.utils import DynamicalSystemRules, HyperGradientRules

pytestmark = pytest.mark.filterwarnings("error::boat_ms.BoatWarning")

TEXT = """{
"_comment": "é",
"gm_op": "ngd",
"na_op": ["Cg "],
"cg": {"k": 7.0, "tolerance": "1e-4"}
}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(tmp_path, encoding):
    (tmp_path / "a.json").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    (tmp_path / "b.json").write_bytes(json.dumps(loss_config()).encode(encoding))
    problem = boat.Problem(tmp_path / "a.json", str(tmp_path / "b.json"), **Program().objects())
    assert problem.build_ll_solver().build_ul_solver().optimizer.method == methods.CG(7, 1e-4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"a": 1,\n}', "line 3"),
        (b"", "is empty"),
        (b"[]", "one JSON object"),
        (b'{"fo_op": "VFO", "fo_op": null}', "'fo_op' two values"),
        (TEXT.encode("cp1252"), "not UTF-8 at line 2"),
        (None, "does not exist"),
    ],
)
def test_bad_files(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(boat.BoatError, match=message) as caught:
        boat.Problem(tmp_path / "a.json", loss_config())
    assert "a.json" in str(caught.value)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"lower_iters": -1}, r"'lower_iters'\] must be a whole number of at least 0, not -1"),
        ({"lower_iters": "1,000"}, "lower_iters"),
        ({"lower_iters": 2.5}, "lower_iters"),
        ({"lower_iters": True}, "lower_iters"),
        ({"return_grad": "false"}, "return_grad.*true or false"),
        ({"CG": {"k": "ten"}}, r"\['CG'\]\['k'\] must be a whole number"),
        ({"CG": {"tolerance": float("nan")}}, "tolerance"),
        ({"CG": 10}, r"\['CG'\] must be a dict"),
        ({"CG": {"k": 1}, "cg": {"k": 2}}, "both 'CG' and 'cg'"),
        ({"fo_op": "PGDO", "PGDO": {"penalty": "l2"}}, "penalty.*'difference' or 'gradient'"),
        ({"fo_op": "GAFFO", "GAFFO": {"lambda": 1, "gap_lambda": 2}}, "one setting"),
        ({"fo_op": "MESA"}, "Did you mean 'MESO'.*fo_op.*VSO, VFO"),
        ({"fo_op": ["VFO", "VSO"]}, "one operation"),
        ({"fo_op": 3}, "fo_op.*a name"),
        ({"fo_op": "DynamicalSystem"}, "no `optimize`"),
        ({"fo_op": "Unroll", "Unroll": {"k": 1}}, "It takes truncate"),
        ({"gm_op": ["NGD", "RAD"]}, r"RAD belongs in config\['na_op'\]"),
        ({"lower_level_model": None}, "lower_level_model.*missing"),
        ({"upper_level_opt": "adam"}, "upper_level_opt.*a MindSpore optimizer"),
        ({"upper_level_var": [1.0]}, "upper_level_var.*Parameters"),
        ({"inner_options": {"steps": 1}}, "inner_options"),
        ({"loss_log_path": 3}, "loss_log_path"),
    ],
)
def test_a_wrong_value_names_its_key(config, message):
    with pytest.raises(ValueError, match=message) as caught:
        Program(**{"gm_op": "NGD", "na_op": "CG"} | config).problem()
    assert isinstance(caught.value, boat.BoatError)


def test_nan_in_a_file_is_a_wrong_value(tmp_path):
    (tmp_path / "a.json").write_text('{"lower_iters": NaN}')
    with pytest.raises(ValueError, match=r"lower_iters.*whole number.*nan"):
        boat.Problem(tmp_path / "a.json", loss_config())


def test_unknown_keys_warn_once_with_the_nearest():
    with pytest.warns(boat.BoatWarning) as caught:
        Program(fo_op="VFO", lower_iter=3, CG={"tolerence": 1}).problem()
    assert [str(w.message).split(". ")[-1] for w in caught] == [
        "Did you mean 'lower_iters'?",
        "Did you mean 'tolerance'?",
    ]
    assert all(w.filename.endswith("compat.py") for w in caught)


@pytest.mark.parametrize(
    ("entry", "error", "message"),
    [
        (None, ValueError, "missing"),
        ({"function": "lower_loss"}, ValueError, "module.name"),
        ({"function": "absent_module.f"}, ImportError, "sys.path"),
        ({"function": "support.compat.lower_los"}, ImportError, "Did you mean 'lower_loss'"),
        ({"function": "support.compat.RATE"}, ValueError, "a function"),
    ],
)
def test_a_bad_loss_leaves_the_configuration_alone(entry, error, message):
    config = {"fo_op": "VFO"}
    with pytest.raises(error, match=f"lower_level_loss.*{message}"):
        boat.Problem(config, loss_config() | {"lower_level_loss": entry}, verbose=False)
    assert config == {"fo_op": "VFO"}


def test_the_configuration_is_kept_and_read_when_building():
    program = Program(gm_op=["NGD", "GDA"], na_op=["RGT", "RAD"], RGT={"truncate_iter": 0})
    problem = boat.Problem(program.config, loss_config())
    assert problem.boat_configs is program.config
    assert callable(program.config["gda_loss"])
    program.config["RGT"]["truncate_iter"] = 1
    assert problem.build_ll_solver() is problem is problem.build_ul_solver()
    assert program.config["ll_opt"] is program.config["lower_level_opt"]
    assert problem.optimizer.method.method == methods.Unroll(2)
    assert problem.check_status() is None


@pytest.mark.parametrize("chosen", [{"fo_op": "VFO"}, {"gm_op": "NGD", "na_op": "RAD"}])
def test_running_before_building(chosen):
    program = Program(**chosen)
    with pytest.raises(RuntimeError, match="build_ll_solver"):
        boat.Problem(program.config, loss_config()).run_iter(*program.feeds, current_iter=0)


def test_bad_feeds_change_nothing():
    program = Program(fo_op="VFO")
    problem, (train, val) = program.problem(), program.feeds
    with pytest.raises(ValueError, match="current_iter"):
        problem.run_iter(train, val, current_iter=-1)
    with pytest.raises(ValueError, match="fogo_batch_input"):
        problem.run_iter([train], [val], 0)
    program.config["fo_ol_batch_input"] = True
    for feeds, message in [(([train] * 2, [val]), "2 feeds"), (([], []), "0 feeds")]:
        with pytest.raises(ValueError, match=message):
            problem.run_iter(*feeds, 0)
    with pytest.raises(ValueError, match="must be lists"):
        problem.run_iter(train, val, 0)
    assert not program.w.any()
    assert not problem.loss_history


def test_module_paths_and_the_registry():
    libraries = {
        "fo_ol": "VSO VFO MESO PGDO ALTO GAFFO",
        "gm_ol": "NGD GDA DI DM",
        "na_ol": "RAD RGT PTT FD CG NS IGA IAD FOA",
    }
    for library, names in libraries.items():
        base = boat.na_ol.HyperGradient if library == "na_ol" else boat.gm_ol.DynamicalSystem
        for name in names.split():
            cls = getattr(importlib.import_module(f"boat_ms.{library}.{name.lower()}"), name)
            assert cls is getattr(getattr(boat, library), name) is boat.Operation_REGISTRY[name]
            assert cls is boat.get_registered_operation(name.lower())
            assert issubclass(cls, base)
    assert boat.boat_opt.Problem is boat.Problem
    assert boat.operation_registry.register_class is boat.register_class
    assert all(hasattr(boat.utils, name) for name in boat.op_utils.__all__)
    with pytest.raises(ValueError, match="Did you mean 'MESO'"):
        boat.get_registered_operation("MESA")


def test_a_pytorch_style_operation_is_refused_not_dropped(monkeypatch):
    class Clipped(boat.na_ol.RAD):
        def compute_gradients(self, **kwargs):
            return {}

    monkeypatch.setitem(boat.Operation_REGISTRY, "Clipped", Clipped)
    with pytest.raises(ValueError, match=r"Write it as a boat_ms\.Method"):
        Program(gm_op="NGD", na_op="Clipped").problem()


def test_order_tables(monkeypatch):
    monkeypatch.setattr(DynamicalSystemRules, "_order", DynamicalSystemRules._order)
    DynamicalSystemRules.set_gradient_order([["NGD"]])
    assert DynamicalSystemRules.get_gradient_order() == [["NGD"]]
    assert HyperGradientRules.get_gradient_order()[-1] == ["CG", "NS"]
    chain = Program(gm_op=["DI", "NGD"], na_op="RAD").problem()._ll_solver.gradient_instances
    assert [type(operation).__name__ for operation in chain] == ["NGD", "DI"]
    with pytest.raises(ValueError, match="list of lists"):
        HyperGradientRules.set_gradient_order(["CG"])
