"""Keeping a model's accuracy: calibration, training, distillation and the choice of precision."""

from .calibration.calibrate import calibrate
from .distillation import distillation_loss
from .fitting import fit, fit_with_stats
from .freezing import trainable
from .precision.search import Precision, search_precision
from .runs.history import History
from .runs.loop import TrainingStopped
from .saving import restore, save

__all__ = [
    "History",
    "Precision",
    "TrainingStopped",
    "calibrate",
    "distillation_loss",
    "fit",
    "fit_with_stats",
    "restore",
    "save",
    "search_precision",
    "trainable",
]
