import numpy as np
import pytest

from boat_ms._engine import backends
from boat_ms._engine.ir import passes, piecewise
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.graph import Program, placeholder


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_step_on_a_flat_vector_never_forms_it(seed, compiled, monkeypatch):
    monkeypatch.setattr(piecewise, "_SMALLEST", 1)
    monkeypatch.setattr(piecewise, "_PIECE", 1)
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 9, 4).tolist()
    shapes = [*((n,) for n in sizes), *((n,) for n in sizes[::-1]), (sum(sizes),), ()]
    *pieces, moment, rate = inputs = [placeholder(i, shape) for i, shape in enumerate(shapes)]
    # The two vectors are cut at different places.
    y, g = p.concat(pieces[:4]), p.concat(pieces[4:])
    new = y - rate * p.where(y > 0, moment * 0.9 + y, p.exp(moment))
    outputs = (*p.split(new, sizes), p.total(new * new), p.total(new * g))
    wide = {x for x in passes.every_node(piecewise.unflattened(outputs[:5])) if x.size == y.size}
    assert wide == {moment}

    *parts, m, r = args = [random.normal(size=shape).astype("f") for shape in shapes]
    y, g = np.concatenate(parts[:4], dtype=float), np.concatenate(parts[4:])
    new = y - r * np.where(y > 0, m * 0.9 + y, np.exp(m))
    found = backends.Executable(Program(tuple(inputs), outputs), backends.default(compiled)).run(
        args
    )
    np.testing.assert_allclose(np.concatenate(found), [*new, new @ new, new @ g], 1e-5, 1e-5)
