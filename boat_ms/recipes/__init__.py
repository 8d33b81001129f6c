"""Ready-made problems for your own Cell and data."""

from boat_ms.recipes._attribution import Influence, Replay
from boat_ms.recipes._batches import Batches
from boat_ms.recipes._cleaning import LabelCleaner
from boat_ms.recipes._few_shot import FewShotLearner, Score
from boat_ms.recipes._mixing import DataMixer
from boat_ms.recipes._tuning import LearningRateTuner, WeightDecayTuner
from boat_ms.recipes._weighting import SampleWeighter

__all__ = [
    "Batches",
    "DataMixer",
    "FewShotLearner",
    "Influence",
    "LabelCleaner",
    "LearningRateTuner",
    "Replay",
    "SampleWeighter",
    "Score",
    "WeightDecayTuner",
]
