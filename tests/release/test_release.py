"""What a release offered still works, and what it stored still opens."""

import json
from pathlib import Path

import numpy as np
import pytest
from release import public_interface, stored_runs

DATA = Path(__file__).parent / "data"
RELEASES = ["e2362cf"]
#: Defaults that are now None, and chosen to suit the model: the old one wherever that worked.
CHOSEN = {("boat_ms.recipes:LabelCleaner", "inner_steps")}


def accepts_every_call(new, old):
    """Whether a signature takes all that the old one took, with the same defaults."""
    positional = [q for q in old if q[1].startswith("POSITIONAL")]
    added = [q for q in new if q not in old]
    optional = all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    return new[: len(positional)] == positional and all(q in new for q in old) and optional


@pytest.mark.parametrize("release", RELEASES)
def test_every_public_name_keeps_its_signature(release):
    broken = {}
    for path, old in json.loads((DATA / f"interface-{release}.json").read_text()).items():
        new = public_interface.signature(public_interface.resolve(path))
        old = old and [[n, kind, "None" if (path, n) in CHOSEN else d] for n, kind, d in old]
        if old is not None and not accepts_every_call(new, old):
            broken[path] = old, new
    assert not broken


@pytest.mark.parametrize("name", stored_runs.RUNS)
@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_run_goes_on_to_the_same_numbers(release, name):
    outer = stored_runs.RUNS[name]()
    outer.load(DATA / release / f"{name}.ckpt")
    end = stored_runs.fit(name, outer, stored_runs.FURTHER)
    assert len(outer.callbacks[0].steps) == stored_runs.SAVED_AT + stored_runs.FURTHER
    np.testing.assert_allclose(end, np.load(DATA / release / "ends.npz")[name], 1e-4, 1e-5)
