"""Data files as users bring them: arrays, pictures, tables, recordings, and folders of those."""

from .labelled_images import read_images

__all__ = ["read_images"]
