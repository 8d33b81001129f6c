"""SampleWeighter and DataMixer, against float64 NumPy and a problem with a known answer."""

import numpy as np
import pytest
from mindspore import Tensor, nn

import boat_ms as boat
from boat_ms import recipes

pytestmark = pytest.mark.filterwarnings("error::boat_ms.PerformanceWarning")

RNG = np.random.default_rng(0)
START, RATE = np.float32([0.5, -0.3, 0.2]), 0.1


def samples(count):
    """Inputs, a mask and targets."""
    inputs, mask = RNG.normal(size=(count, 3)), RNG.random((count, 3)) < 0.8
    return tuple(map(np.float32, (inputs, mask, RNG.normal(size=count))))


TRAIN, TRUSTED = samples(12), samples(8)
SOURCES = {"a": samples(5), "b": samples(2), "c": samples(9)}


class Masked(nn.Cell):
    def __init__(self):
        super().__init__()
        self.layer = nn.Dense(3, 1, Tensor(START[None]), has_bias=False)

    def construct(self, inputs, mask):
        return self.layer(inputs * mask)


def build(recipe, *args, **options):
    model = Masked()
    return recipe(model, *args, inner_optimizer=nn.SGD(model.trainable_params(), RATE), **options)


def errors(w, batch):
    return (batch[0] * batch[1]).astype(float) @ w - batch[2]


def loss_after_a_step(batch, weights):
    """The trusted loss after a step on the sum of ``weights * squared errors``."""
    w = START - RATE * 2 * (weights * errors(START, batch)) @ (batch[0] * batch[1])
    return np.mean(errors(w, TRUSTED) ** 2)


def assert_gradient(grads, function, at):
    expected = (
        np.array([function(at + h) - function(at - h) for h in 1e-6 * np.eye(len(at))]) / 2e-6
    )
    found = np.concatenate([grad.asnumpy().ravel() for grad in grads])
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def line(slope, intercept):
    return nn.Dense(1, 1, Tensor(np.float32([[slope]])), Tensor(np.float32([intercept])))


class TestSampleWeighter:
    @pytest.mark.parametrize("options", [{}, {"micro_batch": 4}])
    def test_hypergradient_takes_the_networks_input_as_a_constant(self, options):
        weighter = build(recipes.SampleWeighter, network=line(-0.5, 0.25), **options)
        losses = errors(START, TRAIN) ** 2

        def outer(theta):
            return loss_after_a_step(TRAIN, sigmoid(theta[0] * losses + theta[1]) / 12)

        assert_gradient(weighter.hypergradient(TRAIN, TRUSTED), outer, np.array([-0.5, 0.25]))
        np.testing.assert_allclose(weighter.weights(TRAIN), sigmoid(0.25 - losses / 2), rtol=1e-4)
        np.testing.assert_allclose(weighter.weight_at([[0.5]]), [[0.5]], rtol=1e-5)

    def test_it_fits_a_line_through_outliers(self):
        rng, model = np.random.default_rng(1), nn.Dense(3, 1, "zeros", has_bias=False)
        inputs = rng.normal(size=(200, 3))
        exact, wild = inputs @ START, np.arange(200) % 4 == 0
        train = inputs, np.where(wild, 2 * inputs[:, 0] + 2, exact)
        weighter = recipes.SampleWeighter(model)
        assert (weighter.weight_at([0, 1, 50]) == 0.5).all()
        weighter.fit([train], [(inputs[:20], exact[:20])], steps=150, progress=False)
        plain = np.linalg.lstsq(*train, rcond=None)[0]
        assert np.abs(model.weight.asnumpy() - START).max() < np.abs(plain - START).max() / 2
        weights = weighter.weight_at([-1, 0, 1e-3, 1, 10, 1e6])
        assert (np.abs(weights - 0.5) < 0.495).all() and weights[1] > 0.9 > 0.2 > weights[4]

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"loss": nn.MSELoss()}, 'reduction="none"'),
            ({"network": nn.Dense(1, 2)}, "n logits"),
            ({"network": nn.ReLU()}, "Cell with parameters"),
            ({"steps": 2}, "inner_steps"),
        ],
    )
    def test_refusals(self, options, message):
        with pytest.raises(boat.BoatError, match=message):
            build(recipes.SampleWeighter, **options).step(TRAIN, TRUSTED)


class Keep(boat.Callback):
    def __init__(self):
        super().__init__()
        self.batches = []

    @boat.callbacks.handles(boat.callbacks.Event.STEP_BEGIN)
    def keep(self, event, phase, optimizer):
        self.batches.append(optimizer.batch[0])


class TestDataMixer:
    @pytest.mark.parametrize("options", [{}, {"micro_batch": 4}])
    def test_hypergradient(self, options):
        mixer = build(recipes.DataMixer, SOURCES, TRUSTED, **options)
        logits, source = np.float32([0.5, -1, 0]), np.repeat([0, 1, 2], [7, 1, 4])
        mixer.model.values[0].set_data(Tensor(logits))
        counts = np.bincount(source)[source]

        def outer(theta):
            return loss_after_a_step(TRAIN, (np.exp(theta) / np.exp(theta).sum())[source] / counts)

        batch = (*TRAIN, np.eye(3)[source] * 12 / counts[:, None])
        assert_gradient(mixer.hypergradient(batch, TRUSTED), outer, logits.astype(float))
        assert mixer.weights()["b"] == pytest.approx(np.exp(-1) / np.exp(logits).sum())

    def test_batches_follow_the_weights_and_lose_no_source(self):
        options = {"batch_size": 12, "outer_lr": [0.0] * 5, "callbacks": [keep := Keep()]}
        mixer = build(recipes.DataMixer, SOURCES, TRUSTED, **options)
        mixer.model.values[0].set_data(Tensor(np.log(np.float32([1e-9, 2, 1]))))
        mixer.fit(steps=5, progress=False)
        assert len(keep.batches) == 5
        for inputs, _, _, shares in keep.batches:
            assert (shares > 0).sum(axis=0).tolist() == [1, 7, 4]
            np.testing.assert_allclose(shares.mean(axis=0), 1, rtol=1e-6)
            for column, source in zip(shares.T, SOURCES.values(), strict=True):
                assert np.isin(inputs[column > 0], source[0]).all()

    def test_it_recovers_the_targets_mixture(self):
        # Each source has one class, so a bias fits the target only under the target's own mixture.
        sources = [(np.zeros((4, 1)), np.full(4, k)) for k in range(3)]
        target = np.zeros((10, 1)), np.repeat([0, 1], [6, 4])
        mixer = recipes.DataMixer(nn.Dense(1, 3), sources, target, batch_size=12, inner_steps=10)
        mixer.fit(steps=300, progress=False)
        assert mixer.weights() == pytest.approx({0: 0.6, 1: 0.4, 2: 0}, abs=0.02)

    def test_no_sample_returns_in_the_first_third_of_an_epoch(self):
        seen, rows = [], np.arange(600.0)[:, None]
        sources = [(rows[:300], rows[:300]), (rows[300:], rows[300:])]

        class Log(boat.callbacks.Callback):
            def call(self, optimizer, **kwargs):
                seen.extend(optimizer.batch[0][0].ravel())

        model = nn.Dense(1, 1)
        frozen = nn.SGD(model.trainable_params(), 1e-12)
        options = {"batch_size": 10, "inner_optimizer": frozen, "outer_lr": 1e-9}
        recipes.DataMixer(model, sources, sources[0], callbacks=[Log()], **options).fit(
            steps=20, progress=False
        )
        assert len(set(seen)) == len(seen) == 200

    def test_it_resumes_exactly(self, tmp_path):
        whole, resumed = (build(recipes.DataMixer, SOURCES, TRUSTED, batch_size=12) for _ in "ab")
        whole.fit(steps=4, progress=False)
        whole.save(tmp_path / "run.ckpt")
        resumed.load(tmp_path / "run.ckpt")
        for mixer in whole, resumed:
            mixer.fit(steps=4, progress=False)
        assert whole.weights() == resumed.weights()

    @pytest.mark.parametrize(
        ("sources", "options", "message"),
        [
            ([TRAIN], {}, "at least two"),
            (TRAIN[0], {}, "a dict or a list"),
            (TRAIN, {}, "source 0 must be arrays"),
            ({"a": TRAIN, "b": (*TRAIN[:2], TRUSTED[2])}, {}, "'b' must have samples"),
            ([TRAIN, (TRAIN[0][:, :2], *TRAIN[1:])], {}, "one length"),
            ([TRAIN, (*TRAIN[:2], np.arange(12))], {}, "kind of number"),
            (SOURCES, {"batch_size": 2}, "Raise `batch_size`"),
            (SOURCES, {"outer_lr": [0.1, -1]}, "outer_lr"),
        ],
    )
    def test_refusals(self, sources, options, message):
        with pytest.raises(boat.BoatError, match=message):
            build(recipes.DataMixer, sources, TRUSTED, **options)

    def test_a_fit_needs_steps_and_batches_with_shares(self):
        mixer = build(recipes.DataMixer, SOURCES, TRUSTED)
        with pytest.raises(boat.BoatError, match="Pass `steps`"):
            mixer.fit(epochs=1)
        with pytest.raises(boat.BoatError, match="must end with the shares"):
            mixer.fit([TRAIN], steps=1)
