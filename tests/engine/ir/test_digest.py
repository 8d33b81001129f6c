"""A program's digest tells it from every other, whatever its inputs are called."""

from boat_ms._engine.frontend.foreign import Foreign
from boat_ms._engine.ir import foreign, scan
from boat_ms._engine.ir import primitives as p
from boat_ms._engine.ir.digest import digest
from boat_ms._engine.ir.graph import Program, placeholder


def of(function, shape=(3, 3), dtype="float32"):
    x, y = (placeholder(object(), shape, dtype) for _ in range(2))
    return digest(Program((x, y), (function(x, y),)))


def looped(factor, length):
    return lambda x, y: scan.scan(lambda k, c: ([c * y * factor], []), [x], length)[0][0]


def test_only_equal_programs_share_a_digest():
    functions = [p.sub, lambda x, y: y - x, p.add, p.matmul, lambda x, y: p.matmul(x, y, True)]
    functions += [lambda x, y: p.sqrt(x), lambda x, y: p.safe_sqrt(x), lambda x, y: x]
    functions += [lambda x, y, n=n: x * p.constant([1, 2, n], "f") for n in (3, 4)]
    functions += [looped(2, 3), looped(2, 4), looped(3, 3)]
    digests = [of(function) for function in functions]
    assert digests == [of(function) for function in functions]
    digests += [of(p.sub, shape=(9,)), of(p.sub, dtype="float64")]
    assert len(set(digests) - {None}) == len(digests)


def test_a_foreign_kernel_or_an_unlisted_input_has_none():
    kernel = Foreign("key", "label", lambda: abs, [])
    assert of(lambda x, y: foreign.call(kernel, [x], *x.kind)) is None
    assert of(lambda x, y: x + placeholder("free", ())) is None
