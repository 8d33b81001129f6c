"""Ready-made problems for your own Cell and data."""

from boat_ms.recipes._attribution import Influence, Replay
from boat_ms.recipes._batches import Batches
from boat_ms.recipes._cleaning import LabelCleaner
from boat_ms.recipes._few_shot import FewShotLearner, Score
from boat_ms.recipes._tuning import LearningRateTuner, WeightDecayTuner

__all__ = [
    "Batches",
    "FewShotLearner",
    "Influence",
    "LabelCleaner",
    "LearningRateTuner",
    "Replay",
    "Score",
    "WeightDecayTuner",
]
