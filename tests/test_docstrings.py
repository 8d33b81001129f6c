"""Every example in a docstring runs and prints what it shows."""

import doctest
import importlib
import pkgutil

import pytest

import boat_ms
from boat_ms._mindspore import releases

MODULES = [
    importlib.import_module(m.name) for m in pkgutil.walk_packages(boat_ms.__path__, "boat_ms.")
]
EXAMPLES = {
    t.name: t for module in MODULES for t in doctest.DocTestFinder().find(module) if t.examples
}


@pytest.mark.parametrize("name", sorted(EXAMPLES))
def test_example(name, tmp_path, monkeypatch):
    if name.endswith(".record_grad") and not releases.HAS_OPEN_TAPE:
        pytest.skip("only ms.grad records")
    monkeypatch.chdir(tmp_path)
    result = doctest.DocTestRunner().run(EXAMPLES[name])
    assert result.attempted and not result.failed
