"""Keeping a model's accuracy: calibration, training, distillation and the choice of precision."""

from .calibration import calibrate
from .distillation import distillation_loss
from .fitting import fit, fit_with_stats, trainable
from .loop import TrainingStopped
from .precision import Precision, search_precision

__all__ = [
    "Precision",
    "TrainingStopped",
    "calibrate",
    "distillation_loss",
    "fit",
    "fit_with_stats",
    "search_precision",
    "trainable",
]
