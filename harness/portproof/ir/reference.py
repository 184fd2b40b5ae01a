"""What the checks know of a reference, whichever framework it is written in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

# "resized" is the evaluation pass at a second input size, of the other parity.
PassName = Literal["eval", "train", "losses", "resized"]
# "quiet" and "loud" are the probe weights, scaled to make epsilons and clipping show.
# "initial" is "built" before port.toml's checkpoint was restored. It is good for statistics only.
# "known" is "built", with NaN for the elements that a lock does not hold.
WeightSet = Literal["built", "probe", "quiet", "loud", "initial", "known"]


@dataclass(frozen=True)
class Weight:
    """One floating-point variable, parameter or buffer."""

    name: str  # unique on its side
    layer: str  # what people call its owner
    shape: tuple[int, ...]
    trainable: bool
    loaded: bool = False  # its built value came from outside: a checkpoint, a file, an array
    restored: bool = False  # that value replaced an initialiser's, which was kept

    @property
    def has_initial(self) -> bool:
        return self.restored or not self.loaded


@dataclass(frozen=True)
class Observation:
    """What the real framework computed in one pass, with one set of weights."""

    outputs: Mapping[str, np.ndarray]  # by path ("", "0", "logits.1"), or by loss term with "total"
    draws: Mapping[str, np.ndarray] = field(default_factory=dict)  # random draws, by the twin's key
    opaque: Mapping[str, np.ndarray] = field(default_factory=dict)  # results the twin can't compute
    updated: Mapping[str, np.ndarray] = field(default_factory=dict)  # weights that the pass wrote
    # Of "total", by weight: the elements at portproof_shared.probes.sample_elements(size). Absent if none flows.
    gradients: Mapping[str, np.ndarray] = field(default_factory=dict)
    texts: Mapping[str, np.ndarray] = field(default_factory=dict)  # outputs that are strings, by path
