"""What a check found."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from portproof.ir.place import Place
from portproof.ledger.entry import Key
from portproof.ledger.ledger import Obligation
from portproof.source.edits import Candidate, Edit

Severity = Literal["error", "warning", "note"]

MODEL_CHECKS = ("architecture", "weights", "forward")  # one sweep answers for all three
CHECKS = (*MODEL_CHECKS, "losses", "gradients", "updates", "init", "preprocessing", "state")
SCRIPT_CHECKS = (*CHECKS[:-2], "data", "loop")  # those of two training scripts
ANY_CHECK = (*CHECKS, "data", "loop")


@dataclass(frozen=True)
class Finding:
    """One mistake, however many layers share it."""

    cause: str
    severity: Severity
    check: str
    message: str
    fix: str = ""
    confirmed: bool = False
    port: tuple[str, ...] = ()
    reference: tuple[str, ...] = ()
    where: tuple[Place, ...] = ()
    port_does: str = ""
    reference_does: str = ""
    error: float | None = None
    error_after_fix: float | None = None
    accepted: str | None = None
    reference_where: tuple[Place, ...] = ()
    diff: str = ""  # the edit that was run and mended it, as a unified diff
    candidates: tuple[Candidate, ...] = field(default=(), compare=False)  # edits to try, likeliest first
    numbers: tuple[float, ...] = field(default=(), compare=False)  # the reference's constants nearby, to guess with
    # JSON-ready extras for the views: "error_map" (rows of floats), "histograms" (see Histograms).
    evidence: dict[str, Any] = field(default_factory=dict, compare=False)
    explains: tuple[Key, ...] = field(default=(), compare=False)  # the ledger's entries that differ because of it

    @property
    def histograms(self) -> Histograms | None:
        found = self.evidence.get("histograms")
        return Histograms(**found) if isinstance(found, dict) else found

    def explaining(self, *obligations: Obligation) -> Finding:
        return replace(self, explains=(*self.explains, *(each.key for each in obligations)))

    def proposing(self, *edits: Edit, words: str = "") -> Finding:
        """With one more way to mend it: all of these edits together."""
        return replace(self, candidates=(*self.candidates, Candidate(edits, words))) if edits else self

    def fails(self, strict: bool) -> bool:
        """Whether it turns the gate red."""
        return self.accepted is None and (self.severity == "error" or (strict and self.severity == "warning"))


@dataclass(frozen=True)
class Histograms:
    """Both sides' values over the same bins."""

    edges: tuple[float, ...]
    reference: tuple[int, ...]
    port: tuple[int, ...]


@dataclass(frozen=True)
class Spikes:
    """How one spiking layer fired. Shares are of its neurons."""

    l1: float
    count: int
    rate: float
    silent: float
    saturated: float


@dataclass(frozen=True)
class LayerRow:
    """One unit, on both sides. A side that lacks the unit has no name."""

    kind: str
    reference: str | None
    port: str | None
    status: Literal["agrees", "differs", "extra", "missing", "unchecked"]
    reference_shape: tuple[int, ...] | None = None
    port_shape: tuple[int, ...] | None = None
    reference_parameters: int = 0
    port_parameters: int = 0
    error: float | None = None  # of its segment alone, on the reference's inputs
    accumulated: float | None = None  # with the port's own values flowing in
    tolerance: float | None = None
    histograms: Histograms | None = None
    spikes: Spikes | None = None


@dataclass(frozen=True)
class LossRow:
    """One loss term. A side that lacks the term has no value."""

    name: str
    reference: float | None
    port: float | None
    port_name: str | None = None
    ratio: float | None = None
    gradient_share: float | None = None


@dataclass(frozen=True)
class LoadEvent:
    """One load or initialisation; consecutive writes from one line are one event."""

    action: str
    tensors: tuple[str, ...]
    where: tuple[Place, ...] = ()


@dataclass(frozen=True)
class SampleView:
    """One sample file as both sides see it. Pictures are base64 PNG, or empty if it is no image."""

    name: str
    error: float | None
    reference: str = ""
    port: str = ""
    difference: str = ""


@dataclass
class Outcome:
    """What a check has to say and show. Nothing here decides a verdict: the ledger does."""

    findings: list[Finding] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # limits of this run that change no status
    layers: list[LayerRow] = field(default_factory=list)
    losses: list[LossRow] = field(default_factory=list)
    curves: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # term -> side -> values
    rates: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # group -> "steps" or a side -> values
    loads: list[LoadEvent] = field(default_factory=list)
    samples: list[SampleView] = field(default_factory=list)
    coverage: dict[str, int] = field(default_factory=dict)
    next_layer: str | None = None  # under --partial: the reference's first layer not yet ported

    def observed(self, obligation: Obligation, findings: Iterable[Finding]) -> None:
        """For faults that are events, and no difference of values: all was watched, and these were seen."""
        findings = list(findings)
        obligation.compare(sum(each.severity != "note" for each in findings), 0)
        self.findings += [each.explaining(obligation) for each in findings]
