"""Keeping a model's accuracy: calibration, training, distillation and the choice of precision."""

from .calibration import calibrate
from .fitting import fit, fit_with_stats, trainable
from .loop import TrainingStopped

__all__ = ["TrainingStopped", "calibrate", "fit", "fit_with_stats", "trainable"]
