"""A traced model: its number formats, its ranges, and its forward pass in the device's integers."""

from .net import Net
from .trace import trace

__all__ = ["Net", "trace"]
