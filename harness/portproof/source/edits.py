"""Edits of the user's source, as plain data.

`at` is a Place with a span, such as any place on a recorded stack. A bare line stands for its statement, or for the
outermost call or other value of that statement.

`code` is Python. It may use `torch`, `nn`, `F`, `np` and `math`, which become whatever the file calls them, and
these parts of the expression at `at`:

    $it         the whole expression
    $0, $1      a call's positional arguments, or an operator's operands
    $eps        the keyword argument of that name
    $args       all of a call's arguments
    $callee     `a.b` in `a.b(c)`
    $receiver   `a` in `a.b(c)` or `a[c]`
"""

from __future__ import annotations

from dataclasses import dataclass

from portproof.ir.place import Place


class EditError(Exception):
    """The source is not as the edit expects, so the edit does not apply."""


@dataclass(frozen=True)
class SetArgument:
    """Set or add a call's argument, or a dict's entry. With no code, take it out."""

    at: Place
    name: str
    code: str | None
    position: int | None = None  # where it stands if it is passed without its name


@dataclass(frozen=True)
class Replace:
    """Replace an expression."""

    at: Place
    code: str
    verbatim: bool = False  # the code is in the user's names already, and has no $ parts


@dataclass(frozen=True)
class Insert:
    """Insert statements beside the one that holds `at`, or beside the block that is `outside` levels around it."""

    at: Place
    code: str
    after: bool = False
    outside: int = 0


@dataclass(frozen=True)
class Remove:
    """Remove the statement that holds `at`."""

    at: Place


@dataclass(frozen=True)
class Move:
    """Move the statement that holds `at`. `to`, `after` and `outside` name its new position, as for Insert."""

    at: Place
    to: Place
    after: bool = False
    outside: int = 0


@dataclass(frozen=True)
class InsertLayer:
    """Put a module beside the one constructed at `at`: in its list or its Sequential, or else in a new Sequential."""

    at: Place
    code: str
    after: bool = False


@dataclass(frozen=True)
class RemoveLayer:
    """Take the module constructed at `at` out of its list or its Sequential, or else leave nn.Identity() there."""

    at: Place


@dataclass(frozen=True)
class Define:
    """Add a function or a class to the file of `at`, unless it is there already. Keep it short, with a docstring."""

    at: Place
    code: str


Edit = SetArgument | Replace | Insert | Remove | Move | InsertLayer | RemoveLayer | Define


@dataclass(frozen=True)
class Candidate:
    """Edits that together may mend one finding. None is shown or kept until the edited port has been run."""

    edits: tuple[Edit, ...]
    words: str = ""  # takes the place of the finding's own sentence, if that describes something else
    # Set for a guess: one of many, which get a quick look before any gets a whole run. From 0, the likeliest, to 5.
    doubt: float | None = None
