"""What the user says that BatchNorms do in training."""

import dataclasses
import difflib
from collections.abc import Mapping

from ..errors import QjaxError
from ..frontend.recognised import Recognised
from ..frontend.training_mode.reading import Behaviour
from .formats import Patterns


def with_batch_norms(source: Recognised, given: Mapping[str, Behaviour]) -> Recognised:
    """`given` maps patterns on the layers' paths to "frozen" or a momentum. The longest that matches wins."""
    if not isinstance(given, Mapping) or not all(isinstance(pattern, str) for pattern in given):
        raise QjaxError(f"`batch_norms` is {given!r}, and must map patterns, as in {{'backbone': 'frozen'}}")
    if not given or source.training is None:
        return source
    layers, patterns = source.training.layers, Patterns("batch_norms", "", dict.fromkeys(given, ""))
    used = patterns.matching(layers.values())
    for pattern, behaviour in given.items():
        if behaviour != "frozen" and not (isinstance(behaviour, float) and 0 <= behaviour <= 1):
            raise QjaxError(
                f"`batch_norms` gives {pattern!r} the value {behaviour!r}, which must be 'frozen' or a momentum "
                "from 0.0 to 1.0: the share of the running statistics that each batch leaves"
            )
        if pattern not in used:
            near = difflib.get_close_matches(pattern, sorted(set(layers.values())), n=5, cutoff=0)
            raise QjaxError(
                f"the pattern {pattern!r} in `batch_norms` matches no layer with running statistics; "
                f"the nearest are {', '.join(near) or 'none'}"
            )
    matches = {index: patterns.matching([name]) for index, name in layers.items()}
    stated = {index: given[max(reversed(found), key=len)] for index, found in matches.items() if found}
    return dataclasses.replace(source, training=dataclasses.replace(source.training, stated=stated))
