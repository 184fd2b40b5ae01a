"""The ledger while a run fills it. Every obligation starts unmeasured, and only `compare` can settle it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from numpy.typing import ArrayLike

from portproof.ledger.distance import distance
from portproof.ledger.entry import Entry, EntryStatus, Key, Omission

CEILING = 1e-2  # however much rounding moves a result, it excuses no more than this
NOT_REACHED = "The run did not get as far as this."
_SEVERITY: tuple[EntryStatus, ...] = ("waived", "agrees", "unmeasured", "differs")


class Obligation:
    """One thing to compare. If it is measured more than once, the worst result stands."""

    def __init__(self, check: str, subject: str) -> None:
        self.key: Key = (check, subject)
        self.replaces: set[Key] = set()
        self.follows: set[Key] = set()  # differences that account for this one, and whose waivers it shares
        self._result: Entry | None = None

    @property
    def entry(self) -> Entry:
        return self._result or Entry(*self.key, reason=NOT_REACHED)

    @property
    def is_open(self) -> bool:
        return self._result is None

    @property
    def agrees(self) -> bool:
        return self.entry.status == "agrees"

    @property
    def differs(self) -> bool:
        return self.entry.status == "differs"

    def compare(
        self,
        port: ArrayLike,
        reference: ArrayLike,
        limit: float = 0.0,
        *,
        scale: float = 0.0,
        rounding: Callable[[], Iterable[ArrayLike]] = tuple,
        ceiling: float = CEILING,
    ) -> bool:
        """Measure, and say whether the two agree.

        `rounding` gives the port's result again, under changes of the size of rounding errors. It is asked only past
        `limit`, and widens the limit to twice what those changes do, up to `ceiling`.
        """
        error = distance(port, reference, scale)
        if math.isnan(error):
            self.leave("The reference itself gives NaN here, so there is nothing to compare with.")
            return False
        widened = limit
        for again in rounding() if limit < error < math.inf else ():
            if math.isfinite(moved := distance(again, port, scale)):
                widened = max(widened, 2 * moved)
            if error <= widened:
                break
        limit = max(limit, min(widened, ceiling))
        if limit < error <= widened:
            reason = f"Rounding alone moves this by {widened / 2:.1e}, so an error of {error:.1e} decides nothing."
            self._settle(Entry(*self.key, "unmeasured", error, limit, reason))
        else:
            self._settle(Entry(*self.key, "agrees" if error <= limit else "differs", error, limit))
        return error <= limit

    def hold(self, error: float, limit: float) -> bool:
        """`compare`, for a relative error that was taken where the arrays were: layer by layer, say."""
        return self.compare(error, 0.0, limit, scale=1.0)

    def waive(self, reason: str) -> None:
        """The user has said that this need not agree."""
        self._result = self._result or Entry(*self.key, "waived", reason=reason)

    def leave(self, reason: str) -> None:
        """It could not be measured, or not all of it: why, and what the user can do."""
        self._settle(Entry(*self.key, reason=reason))

    def doubt(self, reason: str) -> None:
        """A difference that need not be the port's fault decides nothing."""
        if self.differs:
            self._result = replace(self.entry, status="unmeasured", reason=reason)

    def stands_for(self, keys: Iterable[Key]) -> None:
        """Declare an equivalence: these may differ alone, and this measures them jointly. Once it is measured, it
        takes their place."""
        self.replaces.update(keys)

    def _settle(self, entry: Entry) -> None:
        def rank(each: Entry) -> tuple[int, float]:
            return _SEVERITY.index(each.status), each.error or 0.0

        self._result = entry if self._result is None else max(self._result, entry, key=rank)


class Ledger:
    def __init__(self) -> None:
        self._obligations: dict[Key, Obligation] = {}
        self.omissions: list[Omission] = []

    def owe(self, check: str, subject: str) -> Obligation:
        """The obligation of this name, which is listed if it is new."""
        return self._obligations.setdefault((check, subject), Obligation(check, subject))

    def of(self, *checks: str) -> list[Obligation]:
        return [each for each in self if each.key[0] in checks]

    def leave(self, check: str, reason: str) -> None:
        """A check has stopped short, so whatever it has not measured yet stays so."""
        for each in [each for each in self.of(check) if each.is_open] or [self.owe(check, "the rest")]:
            each.leave(reason)

    def skip(self, check: str, subject: str, reason: str) -> None:
        """The user's files don't ask for this, or don't allow it. A measured difference can't be skipped."""
        if (check, subject) not in self._obligations or not self._obligations[check, subject].differs:
            self._obligations.pop((check, subject), None)
            self.omissions.append(Omission(check, subject, reason))

    def forget(self, keys: Iterable[Key]) -> None:
        """For what was measured only on the way to something else that was asked for."""
        for key in list(keys):
            del self._obligations[key]

    @property
    def replaced(self) -> set[Key]:
        """The obligations that a joint measurement has taken over."""
        return {key for each in self._obligations.values() if each.agrees or each.differs for key in each.replaces}

    def __iter__(self) -> Iterator[Obligation]:
        replaced = self.replaced
        return iter([each for key, each in self._obligations.items() if key not in replaced])
