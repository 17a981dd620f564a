"""Keeping a model's accuracy: measuring it, calibration, pruning, training, distillation and mixed precision."""

from .analysis.evaluation import evaluate
from .analysis.scores import Evaluation
from .analysis.sensitivity import LayerError, sensitivity
from .calibration.calibrate import calibrate
from .distillation import distillation_loss
from .fitting import fit, fit_with_stats
from .freezing import trainable
from .precision.search import search_precision
from .precision.trial import Precision
from .pruning.prune import prune
from .runs.history import History
from .runs.loop import TrainingStopped
from .saving import restore, save

__all__ = [
    "Evaluation",
    "History",
    "LayerError",
    "Precision",
    "TrainingStopped",
    "calibrate",
    "distillation_loss",
    "evaluate",
    "fit",
    "fit_with_stats",
    "prune",
    "restore",
    "save",
    "search_precision",
    "sensitivity",
    "trainable",
]
