"""The recipes, with their hypergradients checked against float64 NumPy."""

import mindspore as ms
import mindspore.dataset as ds
import numpy as np
import pytest
from mindspore import Tensor, nn, ops

import boat_ms as boat
from boat_ms import datasets, plots, recipes

pytestmark = pytest.mark.filterwarnings("error::boat_ms.PerformanceWarning")

RNG = np.random.default_rng(0)
X, XV = RNG.normal(size=(2, 12, 3)).astype(np.float32)
Y, YV = RNG.normal(size=(2, 12)).astype(np.float32)
LABELS, LABELS_V = RNG.integers(3, size=(2, 12))


def linear(outputs=1):
    start = np.linspace(-0.5, 0.5, 3 * outputs, dtype=np.float32).reshape(outputs, 3)
    return nn.Dense(3, outputs, Tensor(start), has_bias=False)


W = linear().weight.asnumpy()[0].astype(float)


def slope(w, x=X, y=Y):
    return 2 * x.T @ (x @ w - y) / len(y)


def val_error(w):
    return np.mean((XV @ w - YV) ** 2)


def descend(gradient, w, rate, steps, momentum=0.0):
    velocity = 0
    for _ in range(steps):
        velocity = momentum * velocity + gradient(w)
        w = w - rate * velocity
    return w


def differences(function, at):
    return np.array([function(at + h) - function(at - h) for h in 1e-6 * np.eye(len(at))]) / 2e-6


def assert_gradient(grads, expected):
    found = np.concatenate([grad.asnumpy().ravel() for grad in grads])
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


def softmax(z):
    return np.exp(z) / np.exp(z).sum(axis=1, keepdims=True)


class TestLabelCleaner:
    def test_hypergradient_of_a_classifier(self):
        model, rows = linear(3), np.arange(12, dtype=np.int32)[::-1].copy()
        start, hot = model.weight.asnumpy().T.astype(float), np.eye(3)[LABELS[rows]]

        def objective(scores):
            w = 1 / (1 + np.exp(-scores[rows]))
            w = w * (hot @ ((hot.sum(axis=0) + 1) / (w @ hot + 1)))

            def gradient(v):
                return X[rows].T @ (w[:, None] * (softmax(X[rows] @ v) - hot)) / 12 + 0.003 * v

            v = descend(gradient, start, 0.1, 2, 0.9)
            doubt = 1 - softmax(X @ v).max(axis=1).mean()
            return -np.log(softmax(XV @ v)[range(12), LABELS_V]).mean() + 3 * doubt

        cleaner = recipes.LabelCleaner(model, (X, LABELS), (XV, LABELS_V), inner_steps=2)
        grads = cleaner.hypergradient((X[rows], LABELS[rows], rows), (XV, LABELS_V, X))
        assert_gradient(grads, differences(objective, np.zeros(12)))

    @staticmethod
    def regression(**options):
        x = np.random.default_rng(1).normal(size=(80, 3)).astype(np.float32)
        y = x @ np.float32([1, -2, 0.5])
        y[:10] += 8
        options = {"batch_size": 20, "inner_steps": 2, "check": False} | options
        return recipes.LabelCleaner(linear(), (x[:60], y[:60]), (x[60:], y[60:]), **options)

    def test_outliers_of_a_regression_get_low_weights(self):
        cleaner = self.regression()
        assert (cleaner.weights() == 0.5).all() and not len(cleaner.suspects())
        cleaner.fit(epochs=30, progress=False)
        # Not all of them: with three coefficients, some outliers cancel others.
        assert np.median(cleaner.weights()[:10]) < 0.25 < np.median(cleaner.weights()[10:])
        assert (np.diff(cleaner.weights()[cleaner.suspects()]) >= 0).all()

    def test_a_step_moves_only_the_weights_of_its_batch(self):
        cleaner = self.regression()
        for moved in 20, 40:
            before = cleaner.weights()
            cleaner.fit(steps=1, progress=False)
            assert (cleaner.weights() != before).sum() == 20
            assert (cleaner.weights() != 0.5).sum() == moved

    def test_resume_is_exact_in_a_new_cleaner_and_in_the_same(self, tmp_path):
        first = self.regression()
        first.fit(steps=4, progress=False)
        first.save(tmp_path / "run.ckpt")
        first.fit(steps=4, progress=False)
        expected = first.weights()
        for cleaner in self.regression(), first:
            cleaner.load(tmp_path / "run.ckpt")
            cleaner.fit(steps=4, progress=False)
            np.testing.assert_array_equal(cleaner.weights(), expected)

    def test_suspects_leave_out_what_the_model_predicts_and_keep_each_mode(self):
        model = nn.SequentialCell(linear(3), nn.Dropout(p=0.9)).set_train()
        model[0].set_train(False)
        pipeline = ds.NumpySlicesDataset((X, LABELS), shuffle=False).batch(5)
        cleaner = recipes.LabelCleaner(model, pipeline, [(XV, LABELS_V)], batch_size=5)
        ops.assign(cleaner.trainable_variables()[0], Tensor(2 - np.arange(12, dtype=np.float32)))
        low = list(range(11, 2, -1))
        guesses = (X @ model[0].weight.asnumpy().T).argmax(axis=1)
        assert cleaner.suspects(confirm=False).tolist() == low
        assert cleaner.suspects().tolist() == [i for i in low if guesses[i] != LABELS[i]]
        assert [model.training, model[0].training, model[1].training] == [True, False, True]

    def test_the_trusted_loss_has_no_dropout_and_takes_float64(self):
        model = nn.SequentialCell(linear(), nn.Dropout(p=0.5)).set_train()
        cleaner = recipes.LabelCleaner(model, (X, Y), (XV, YV))
        batch = Tensor(X, ms.float64), Y, np.arange(12, dtype=np.int32)
        assert cleaner.evaluate(batch, (XV, YV), steps=0) == pytest.approx([val_error(W)], 1e-5)

    def test_an_optimizer_of_another_model_is_refused(self):
        with pytest.raises(boat.BoatError, match="no parameter of this model"):
            self.regression(inner_optimizer=nn.SGD(linear().trainable_params()))

    def test_a_loss_that_averages_is_refused(self):
        with pytest.raises(boat.BoatError, match='reduction="none"'):
            self.regression(loss=lambda out, y: ops.square(out[:, 0] - y).mean()).fit(steps=1)

    @pytest.mark.parametrize(
        ("train", "message"),
        [
            ((X, Y[:5]), "one row for every sample"),
            ((X[:0], Y[:0]), "one row for every sample"),
            (X, r"\(inputs, labels\)"),
            (list(zip(X, Y, strict=True)), "single samples"),
        ],
    )
    def test_bad_data(self, train, message):
        with pytest.raises(boat.BoatError, match=message):
            recipes.LabelCleaner(linear(), train, (XV, YV))


@pytest.mark.parametrize(("per", "size"), [("layer", 1), ("weight", 3)])
class TestTuners:
    def test_weight_decay(self, per, size):
        def objective(log):
            return val_error(descend(lambda w: slope(w) + np.exp(log) * w, W, 0.05, 3, 0.9))

        tuner = recipes.WeightDecayTuner(linear(), per=per, initial=0.5, inner_steps=3)
        expected = differences(objective, np.full(size, np.log(0.5)))
        assert_gradient(tuner.hypergradient((X, Y), (XV, YV)), expected)
        tuner.step((X, Y), (XV, YV))
        moved = 0.5 * np.exp(-0.1 * np.sign(expected))
        np.testing.assert_allclose(tuner.decays()["weight"].ravel(), moved, rtol=1e-4)

    def test_learning_rate(self, per, size):
        def objective(log):
            return val_error(descend(slope, W, np.exp(log), 3, 0.9))

        tuner = recipes.LearningRateTuner(linear(), per=per, initial=0.05, inner_steps=3)
        tuner.fit([(X, Y)], [(XV, YV)], steps=12, progress=False)  # each must start from W
        at = np.log(tuner.rates()["weight"].ravel().astype(float))
        assert at.shape == (size,)
        assert_gradient(tuner.hypergradient((X, Y), (XV, YV)), differences(objective, at))


def two_layers():
    return nn.SequentialCell(nn.Dense(3, 2), nn.Tanh(), nn.Dense(2, 1))


def test_tuners_share_settings_as_asked_and_follow_the_optimizer():
    tuner = recipes.WeightDecayTuner(two_layers(), per="model")
    assert list(tuner.decays()) == ["0.weight", "2.weight"]
    assert len(tuner.trainable_variables()) == 1
    model = two_layers()
    adam = nn.Adam(model[2].trainable_params()[::-1])
    assert list(recipes.LearningRateTuner(model, inner_optimizer=adam).rates()) == [
        "2.bias",
        "2.weight",
    ]


def loss_at_the_start(model, batch, **options):
    tuner = recipes.WeightDecayTuner(model, mode="eager", check=False, **options)
    return tuner.evaluate(batch, batch, steps=0)[0]


@pytest.mark.parametrize("loss", [None, nn.MSELoss(), ops.mse_loss])
def test_flat_targets_meet_their_own_outputs_also_in_a_float64_pipeline(loss):
    batch = Tensor(XV, ms.float64), Tensor(YV, ms.float64)
    assert loss_at_the_start(linear(), batch, loss=loss) == pytest.approx(val_error(W), 1e-5)


def test_stock_cross_entropy_takes_int64_labels():
    model = linear(3)
    expected = -np.log(softmax(X @ model.weight.asnumpy().T)[range(12), LABELS]).mean()
    found = loss_at_the_start(model, (X, LABELS), loss=nn.CrossEntropyLoss())
    assert found == pytest.approx(expected, 1e-5)


def test_integer_inputs_reach_the_model_as_they_are():
    model = nn.Embedding(3, 1, embedding_table=Tensor([[1.0], [2.0], [3.0]]))
    assert loss_at_the_start(model, (np.arange(3), np.ones(3))) == pytest.approx(5 / 3)


@pytest.mark.parametrize("recipe", [recipes.WeightDecayTuner, recipes.LearningRateTuner])
def test_a_tuner_validates_without_dropout(recipe):
    model = nn.SequentialCell(linear(), nn.Dropout(p=0.5)).set_train()
    found = recipe(model).evaluate((X, Y), (XV, YV), steps=0)
    assert found == pytest.approx([val_error(W)], 1e-5) and model[1].training


@pytest.mark.parametrize("layer", [lambda: nn.Dropout(p=0.5), lambda: nn.BatchNorm1d(1)])
def test_a_layer_whose_mode_nobody_set_is_reported(layer, recwarn):
    def step(model):
        recipes.WeightDecayTuner(model, inner_steps=1, check=False).step((X, Y), (XV, YV))

    step(nn.SequentialCell(linear(), layer()).set_train(False))
    assert not [w for w in recwarn if issubclass(w.category, boat.BoatWarning)]
    with pytest.warns(boat.BoatWarning, match="set_train") as caught:
        step(nn.SequentialCell(linear(), layer()))
    assert caught.pop(boat.BoatWarning).filename == __file__


def test_a_tuner_resumes_exactly_on_batches_that_were_read_before(tmp_path):
    data = recipes.Batches(X, Y, size=6), recipes.Batches(XV, YV, size=6)
    first, second = (recipes.WeightDecayTuner(linear(), inner_steps=1, check=False) for _ in "12")
    first.fit(*data, steps=3, progress=False)
    first.save(tmp_path / "run.ckpt")
    expected = first.fit(*data, steps=3, progress=False)["outer_loss"]
    for tuner in first, second:
        tuner.load(tmp_path / "run.ckpt")
        assert tuner.fit(*data, steps=3, progress=False)["outer_loss"] == expected


class TestFewShot:
    TASKS = boat.Tasks([(X, Y)] * 2), boat.Tasks([(XV, YV)] * 2)

    @pytest.mark.parametrize("algorithm", ["maml", "fomaml", "meta-sgd", "reptile", "imaml"])
    def test_hypergradient(self, algorithm):
        end = descend(slope, W, 0.1, 2)
        near = descend(lambda w: slope(w) + 2 * (w - W), W, 0.1, 2)
        hessian = 2 * X.T @ X / 12 + 3 * np.eye(3)  # with the pull of 2 and the damping of 1
        expected = {
            "maml": differences(lambda w: val_error(descend(slope, w, 0.1, 2)), W),
            "fomaml": slope(end, XV, YV),
            "meta-sgd": differences(
                lambda v: val_error(descend(slope, v[:3], v[3:], 2)), np.r_[W, [0.1] * 3]
            ),
            "reptile": W - end,
            "imaml": 2 * np.linalg.solve(hessian, slope(near, XV, YV)),
        }[algorithm]
        learner = recipes.FewShotLearner(linear(), algorithm, inner_steps=2, check=False)
        assert_gradient(learner.hypergradient(*self.TASKS), expected)

    def test_anil_adapts_the_head_and_learns_everything(self):
        model = two_layers()
        for head, names in (None, ["2.weight", "2.bias"]), (model[0], ["0.weight", "0.bias"]):
            learner = recipes.FewShotLearner(model, "anil", head=head)
            assert learner.inner.parameter_names == names
            assert len(learner.trainable_variables()) == 4

    def test_anil_passes_over_a_final_normalization(self):
        model = nn.SequentialCell(linear(3), nn.BatchNorm1d(3))
        assert recipes.FewShotLearner(model, "anil").inner.parameter_names == ["0.weight"]

    @pytest.mark.parametrize("training", [False, True])
    def test_predictions_use_the_batchs_statistics_and_no_dropout(self, training):
        model = nn.SequentialCell(linear(), nn.BatchNorm1d(1), nn.Dropout(p=0.5))
        learner = recipes.FewShotLearner(model.set_train(training), check=False)
        expected = (XV @ W - (XV @ W).mean()) / np.sqrt((XV @ W).var() + 1e-5)
        with learner.inner.adapted((X, Y), steps=0):
            np.testing.assert_allclose(model(Tensor(XV)).asnumpy()[:, 0], expected, atol=1e-5)
        score = learner.score([self.TASKS], steps=0)
        assert score.mean == pytest.approx(np.mean((expected - YV) ** 2), 1e-4)
        assert [layer.training for layer in model] == [training] * 3
        assert model[1].moving_mean.tolist() == [0]

    def test_a_metric_may_be_a_comparison(self):
        learner = recipes.FewShotLearner(linear(), check=False)
        score = learner.score([self.TASKS], steps=0, metric=lambda out, y: out[:, 0] > y)
        assert score.mean == pytest.approx(np.mean(XV @ W > YV))

    def test_score_is_the_loss_of_a_regression(self):
        learner = recipes.FewShotLearner(linear(), check=False)
        score = learner.score([self.TASKS] * 3, tasks=5, steps=2)
        np.testing.assert_allclose(score.values, [val_error(descend(slope, W, 0.1, 2))] * 5, 1e-5)

    def test_score_is_the_accuracy_of_a_classifier(self):
        model = linear(3)
        sampler = datasets.FewShotTasks(X, np.arange(12) % 3, ways=3, queries=3, tasks=4)
        score = recipes.FewShotLearner(model).score(sampler, tasks=4, steps=0)
        weight = model.weight.asnumpy()
        expected = [((x @ weight.T).argmax(axis=1) == y).mean() for x, y in sampler.batch(0)[1]]
        np.testing.assert_allclose(score.values, expected, 1e-6)

    def test_the_interval_covers_the_mean_95_times_in_100(self):
        scores = map(recipes.Score, np.random.default_rng(0).normal(1, 2, (2000, 100)))
        assert 0.935 < np.mean([abs(score.mean - 1) < score.interval for score in scores]) < 0.965
        assert recipes.Score(np.ones(1)).interval == np.inf


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: loss_at_the_start(linear(), (X.astype(np.uint8), Y)), "UInt8. Give it float32"),
        (lambda: loss_at_the_start(linear(3), (X, LABELS.tolist())), "Convert a list"),
        (lambda: loss_at_the_start(linear(), (X, Y), loss=lambda a, b: a - b), "broadcast"),
        (lambda: loss_at_the_start(linear(), (X, Y), steps=3), "inner_steps"),
        (
            lambda: loss_at_the_start(
                linear(), (X, Y), inner_optimizer=nn.SGD(linear().trainable_params())
            ),
            "no parameter of this model",
        ),
        (
            lambda: recipes.LearningRateTuner(linear(), mode="eager").step((1e20 * X, Y), (X, Y)),
            "lower rate with `initial`",
        ),
        (lambda: recipes.FewShotLearner(linear(), outer_lr=-1), "outer_lr"),
        (lambda: recipes.Batches((Y, YV)), "one by one"),
        (lambda: datasets.FewShotTasks((X, LABELS)), "one by one"),
        (lambda: plots.curves({"a": X}), "each line"),
        (lambda: plots.histograms({"a": ["x"]}), "numbers"),
        (lambda: recipes.FewShotLearner(nn.Dense), "instance of"),
        (lambda: recipes.FewShotLearner(nn.ReLU()), "no trainable"),
        (lambda: recipes.FewShotLearner(linear(), "MAML"), "'maml'"),
        (lambda: recipes.FewShotLearner(linear(), head=linear()), "anil"),
        (lambda: recipes.FewShotLearner(linear(), "anil", head=linear()), "of the model"),
        (lambda: recipes.FewShotLearner(linear(), loss=nn.MSELoss), "function of"),
        (lambda: recipes.FewShotLearner(linear()).score(TestFewShot.TASKS), "one pair"),
        (lambda: recipes.FewShotLearner(linear()).score([]), "no tasks"),
        (lambda: recipes.WeightDecayTuner(linear(), per="unit"), "'layer'"),
        (lambda: recipes.WeightDecayTuner(linear(), initial=0), "above 0"),
        (lambda: recipes.WeightDecayTuner(linear(), initial=20), "maximum"),
        (lambda: recipes.WeightDecayTuner(linear(3)).step((X, Y), (X, Y)), "No default loss"),
        (lambda: recipes.WeightDecayTuner(linear()).step((X, LABELS), (X, Y)), "No default loss"),
        (lambda: recipes.WeightDecayTuner(linear()).step(X, X), r"\(inputs, targets\)"),
        (lambda: plots.curves([1, 2]), "by name"),
        (lambda: plots.curves({"a": [1, 2]}, x=[1]), "2 values"),
        (lambda: plots.histograms({"a": [np.nan]}), "NaN"),
        (lambda: plots.images(X), "must be"),
        (lambda: plots.images(np.ones((2, 3, 3)), ["one"]), "1 captions"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(boat.BoatError, match=message):
        call()


@pytest.mark.parametrize("seed", range(10))
def test_batches_have_one_size_and_cover_every_sample_in_a_new_order(seed):
    count, size = np.random.default_rng(seed).integers([30, 1], [90, 30]).tolist()
    batches = recipes.Batches(np.arange(count), -np.arange(count), size=size, seed=seed)
    first, second = np.array(list(batches)), np.array(list(batches))
    assert len(first) == len(batches) and first.shape[2] <= size
    assert set(first[:, 0].ravel()) == set(range(count)) and (first[:, 0] == -first[:, 1]).all()
    assert (first != second).any()


def test_a_sampler_has_a_length_only_if_it_ends():
    assert len(datasets.SinusoidTasks(batches=3)) == 3 and datasets.SinusoidTasks()
    with pytest.raises(boat.BoatError, match="never ends"):
        len(datasets.SinusoidTasks())


def test_pictures_may_have_their_channels_last():
    picture = np.linspace(0, 1, 24).reshape(2, 4, 3)
    for given in picture, np.moveaxis(picture, -1, 0):
        np.testing.assert_allclose(plots.images(given[None]).axes[0].images[0].get_array(), picture)


def test_plots_show_their_data_and_keep_names_as_text(tmp_path):
    name = r"_cost in $\nonsense$"
    figure = plots.curves({name: ms.Tensor([3.0, 1.0])}, title=name)
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[1, 3], [2, 1]]
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == [name]
    counts = plots.histograms({name: [0, 0, 1]}, bins=2)
    assert [bar.get_height() for bar in counts.axes[0].patches] == [2, 1]
    for each in figure, counts, plots.images(np.ones((1, 3, 2, 2)), [name]):
        each.savefig(tmp_path / "plot.png")


def test_the_cleaner_s_defaults_suit_a_convolutional_network():
    pixels, labels = datasets.load_digits()
    images = ((pixels - pixels.mean(axis=0)) / 4).reshape(-1, 1, 8, 8)
    noisy, wrong = datasets.corrupt_labels(labels[:1000], 0.4)
    layers = [nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dense(512, 10)]
    model, trusted = nn.SequentialCell(layers).set_train(), (images[-100:], labels[-100:])
    cleaner = recipes.LabelCleaner(model, (images[:1000], noisy), trusted)
    assert max(cleaner.fit(epochs=10, progress=False)["outer_loss"]) < 6
    suspects = cleaner.suspects()
    assert 2 * wrong[suspects].sum() / (len(suspects) + wrong.sum()) > 0.85
