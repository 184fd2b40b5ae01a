"""How large a model this machine can compare. A larger one is refused before the kernel has to kill the run."""

import contextlib
import math
import os

from portproof_shared.errors import UserError

SETTING = "PORTPROOF_MEMORY_GB"
GB = 2**30
# What a run takes, as measured: the frameworks, and bytes for each weight and for each value that a pass computes.
FRAMEWORKS = GB
PER_WEIGHT = 16
PER_WEIGHT_IN_ONE_PROCESS = 26  # with a PyTorch reference, which stays in memory beside the port
PER_TRAINED_WEIGHT = 56
PER_VALUE = 16
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def installed() -> float:
    """In bytes: the machine's memory, or a container's share of it. Infinite where the system doesn't tell."""
    stated = os.environ.get(SETTING)
    if stated:
        with contextlib.suppress(ValueError):
            if float(stated) > 0:
                return float(stated) * GB
        raise UserError("{} is {!r}; set it to a number of gigabytes.".format(SETTING, stated))
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError), open(path, encoding="ascii") as file:
            limits.append(int(file.read()))
    return min(limits)


class Room:
    """What fits in memory."""

    def __init__(self, per_weight: int = PER_WEIGHT) -> None:
        self._per_weight = per_weight
        self._installed = installed()
        self._free = max(self._installed - FRAMEWORKS, 0)

    def holds(self, weights: int) -> bool:
        return weights * self._per_weight <= self._free

    def require_weights(self, whose: str, weights: int) -> None:
        if not self.holds(weights):
            problem = "{} has at least {:,} weights, past the limit of {:,.0f}".format(
                whose, weights, self._free / self._per_weight
            )
            raise self._refusal(problem, "Build both sides with fewer or narrower layers, or compare them by parts")

    def require_training(self, weights: int) -> None:
        if weights * PER_TRAINED_WEIGHT > self._free:
            problem = "To train {:,} weights is past the limit of {:,.0f}".format(
                weights, self._free / PER_TRAINED_WEIGHT
            )
            raise self._refusal(problem, "Build both sides with fewer or narrower layers for this check")

    def require_values(self, whose: str, weights: int, values: int) -> None:
        free = max(self._free - weights * PER_WEIGHT, 0)
        if values * PER_VALUE > free:
            problem = "One pass of the {} computes at least {:,} values, past the limit of {:,.0f}".format(
                whose, values, free / PER_VALUE
            )
            raise self._refusal(problem, "Reduce the batch size (2 is enough) or the other sizes of the inputs")

    def _refusal(self, problem: str, remedy: str) -> UserError:
        return UserError(
            "{} for {:.4g} GB of memory, 1 of which the frameworks take. {}. {} states how much there is.".format(
                problem, self._installed / GB, remedy, SETTING
            )
        )
