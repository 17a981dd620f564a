"""Reads a user's model into a float graph. This is the one reader of jaxprs.

Each folder imports only those above it:

    jaxpr          terms, and the reading of a jaxpr into them
    models         a model of any library, as one function of flat lists of arrays
    patterns       groups of terms, recognised as the layers that they are
    lower          terms, as the nodes of a graph
    gradients      the model's own gradient rules, kept beside the graph
    training_mode  the model read a second time, with dropout and live BatchNorm
    checks         the graph against the model, in values and in gradients
"""

from .recognise import recognise
from .recognised import Recognised

__all__ = ["Recognised", "recognise"]
