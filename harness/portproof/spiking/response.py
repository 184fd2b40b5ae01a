"""Each layer of neurons against the reference's activation: driven with a ramp of currents, and in the real run."""

from __future__ import annotations

import functools
import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import FrameType

import torch

from portproof.ir.place import Place
from portproof.mapping.matching import relative_error
from portproof.observe.record.places import user_places
from portproof.spiking.firing import Firing, Stepper
from portproof.spiking.folding import NeuronLayer

NEAR = 2e-5  # of a layer's largest current: this close to a threshold, either level is right
CLIPPED = 0.05  # the share of a rate-coded layer's activation that saturation may cost


@dataclass(frozen=True)
class SpikeTarget:
    """What one site's spikes must add up to. Tensors are flat, in the port's order of elements."""

    function: Callable[[torch.Tensor], torch.Tensor]
    top: float  # the highest level; infinite for a ReLU
    is_quantised: bool

    def nearest(self, current: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        """The activation of `current`, with ties settled as `output` settles them."""
        near = NEAR * float(current.abs().max())
        below, at, above = (self.function(current + shift) for shift in (-near, 0.0, near))
        other = torch.where((output - below).abs() < (output - above).abs(), below, above)
        return torch.where((output - other).abs() < (output - at).abs(), other, at) if self.is_quantised else at

    def has_ties(self, current: torch.Tensor) -> bool:
        near = NEAR * float(current.abs().max())
        return self.is_quantised and not torch.allclose(self.function(current - near), self.function(current + near))

    def error(self, current: torch.Tensor, output: torch.Tensor) -> float:
        return relative_error(output, self.nearest(current, output))

    def miss(self, current: torch.Tensor, output: torch.Tensor, spike: float) -> tuple[float, float]:
        """The worst element's error, and its limit: rounding, if the activation is quantised. Else that is one spike,
        which shrinks with T, and counts only up to where the neurons saturate."""
        wanted = self.nearest(current, output)
        size = float(wanted.abs().max()) or 1.0
        wanted = wanted if self.is_quantised else wanted.clamp(max=float(output.max()))
        return float((output - wanted).abs().max()) / size, 1e-4 if self.is_quantised else 1.001 * spike / size


@dataclass(frozen=True)
class Flaw:
    """What is wrong with one site's neurons."""

    cause: str
    problem: str  # follows the neurons' names
    fix: str
    error: float
    error_after_fix: float | None = None
    confirmed: bool = False
    port_does: str = ""
    reference_does: str = ""
    words: str = "$^"  # patterns for the lines of the neuron's class to blame, one a line
    is_inherent: bool = True  # false if a fault upstream could bring it about
    is_approximation: bool = False  # the neurons work as such neurons do, and only come close
    where: tuple[Place, ...] = ()  # of a reset that is in the wrong place
    settings: tuple[tuple[str, str], ...] = ()  # of SpikingJelly's constructor, that mend it


class Responses:
    """Drives every site at once with a ramp that covers its activation's range."""

    def __init__(self, stepper: Stepper, targets: Mapping[NeuronLayer, SpikeTarget]) -> None:
        self.stepper, self.targets, real = stepper, targets, stepper.run().layers
        # A rate code is driven up to where it saturates, which the real run may not have shown.
        is_bounded = all(target.top < torch.inf for target in targets.values())
        flat_out = real if is_bounded else stepper.run(lambda site, step: torch.full((site.current.size,), 1e6)).layers
        self.ramps = {site: _ramp(targets.get(site), real[site], float(flat_out[site].output.max())) for site in real}
        self._shifts: dict[float, dict[NeuronLayer, Firing]] = {}

    def drive(
        self,
        pulse: bool,
        change: Callable[[NeuronLayer, torch.Tensor], torch.Tensor] | None = None,
        remembering: bool = False,
    ) -> dict[NeuronLayer, Firing]:
        """With `pulse`, all of the current comes at the first step."""
        totals = {site: change(site, ramp) if change else ramp for site, ramp in self.ramps.items()}

        def current(site: NeuronLayer, step: int) -> torch.Tensor:
            return totals[site] * ((step == 0) if pulse else 1 / self.stepper.steps) / self.stepper.unit

        return self.stepper.run(current, remembering).layers

    def passes(self, site: NeuronLayer, firing: Firing, output: torch.Tensor | None = None) -> bool:
        output = firing.output if output is None else output
        return operator.le(*self.targets[site].miss(self.ramps[site], output, firing.largest * self.stepper.unit))

    def miss(self, site: NeuronLayer) -> tuple[float, float]:
        """The error and its limit, under the drive that suits the neurons better."""
        firings = [run[site] for run in self.driven.values()]
        misses = (self.targets[site].miss(self.ramps[site], f.output, f.largest * self.stepper.unit) for f in firings)
        return min(misses, key=lambda miss: miss[0] - miss[1])

    @functools.cached_property
    def driven(self) -> dict[bool, dict[NeuronLayer, Firing]]:
        return {pulse: self.drive(pulse) for pulse in ((True, False) if self.stepper.unit == 1 else (False,))}

    @functools.cached_property
    def failing(self) -> list[NeuronLayer]:
        return [site for site in self.targets if not any(self.passes(site, run[site]) for run in self.driven.values())]

    @functools.cached_property
    def is_pulsed(self) -> bool:
        """Which drive the neurons suit better."""
        return min(self.driven, key=lambda pulse: sum(self._error(site, pulse) for site in self.targets))

    def _error(self, site: NeuronLayer, pulse: bool) -> float:
        return self.targets[site].error(self.ramps[site], self.driven[pulse][site].output)

    def flaws(self) -> Iterator[tuple[NeuronLayer, Flaw]]:
        for site in self.failing:
            error = self._error(site, self.is_pulsed)
            # A rate has no levels to miss, and forgets where it started.
            levels = (self._top, self._start, self._step) if self.targets[site].is_quantised else ()
            tried = (trial(site, error) for trial in (self._memory, *levels, self._reset))
            yield site, next((flaw for flaw in tried if flaw), None) or self._unknown(site, error)

    def _firing(self, site: NeuronLayer) -> Firing:
        return self.driven[self.is_pulsed][site]

    def _spike(self, site: NeuronLayer) -> float:
        return self._firing(site).largest * self.stepper.unit

    def _level(self, site: NeuronLayer) -> float:
        """The reference's step between levels."""
        levels = self.targets[site].function(self.ramps[site]).unique()
        gaps = levels.diff()
        return float(gaps[gaps > 1e-4 * levels.abs().max()].min()) if len(levels) > 1 else self._spike(site)

    def _if_mended(self, site: NeuronLayer, firing: Firing, output: torch.Tensor, flaw: Flaw) -> Flaw | None:
        if not self.passes(site, firing, output) or not output.any():
            return None
        return replace(flaw, confirmed=True, error_after_fix=self.targets[site].error(self.ramps[site], output))

    @functools.cached_property
    def _remembering(self) -> list[dict[NeuronLayer, Firing]]:
        return [self.drive(pulse, remembering=True) for pulse in self.driven]

    def _memory(self, site: NeuronLayer, error: float) -> Flaw | None:
        for pulse, run in zip(self.driven, self._remembering, strict=True):
            if not torch.equal(run[site].output, self.driven[pulse][site].output):
                flaw = Flaw(
                    "state-not-reset",
                    "are reset between the steps of one sample, so that they lose their charge.",
                    "Move the reset out of the loop over time: reset once for each batch.",
                    error,
                    confirmed=True,
                    where=self._written_from_outside(site),
                )
                return self._if_mended(site, run[site], run[site].output, flaw) or flaw
        return None

    def _written_from_outside(self, site: NeuronLayer) -> tuple[Place, ...]:
        """The lines that set an attribute of the neuron while it is not running."""
        neuron = self.stepper.program.model.get_submodule(site.module)
        parts = {id(part) for part in neuron.modules()}
        places: list[Place] = []

        def on_event(frame: FrameType, event: str, argument: object) -> None:
            if event == "call" and frame.f_code.co_name == "__setattr__" and id(frame.f_locals.get("self")) in parts:
                stack = [each for each, _ in traceback.walk_stack(frame)]
                inside = [each.f_code.co_name for each in stack if id(each.f_locals.get("self")) in parts]
                if not places and not {"forward", "train"} & set(inside):
                    # The call that is in the wrong place, rather than the method that it calls.
                    outside = next(each for each in stack if id(each.f_locals.get("self")) not in parts)
                    places.extend(place for place in user_places(outside) if not place.library)

        previous = sys.getprofile()
        sys.setprofile(on_event)
        try:
            replace(self.stepper, warmed=False).run()
        finally:
            sys.setprofile(previous)
        return tuple(places)

    def _top(self, site: NeuronLayer, error: float) -> Flaw | None:
        target, firing, level = self.targets[site], self._firing(site), self._level(site)
        reached = float(firing.output.max())
        if not level or abs(reached - target.top) < level / 2:
            return None
        # Too low a ceiling is right up to where it stops.
        stopped = (firing.output >= reached * 0.9999) & (reached < target.top)
        mended = torch.where(stopped, target.function(self.ramps[site]), firing.output).clamp(max=target.top)
        flaw = Flaw(
            "activation",
            f"stop at level {reached / level:.3g}, where the reference's activation stops at {target.top / level:.3g}.",
            "Let a neuron fire until its count of spikes reaches the reference's highest level, and no further; "
            "there must be at least that many steps.",
            error,
            words="<=\n<|clamp",
        )
        return self._if_mended(site, firing, mended, flaw)

    def _shifted(self, share: float) -> dict[NeuronLayer, Firing]:
        def shifted(site: NeuronLayer, ramp: torch.Tensor) -> torch.Tensor:
            return ramp + share * self._level(site) if site in self.targets else ramp

        if share not in self._shifts:
            self._shifts[share] = self.drive(self.is_pulsed, shifted)
        return self._shifts[share]

    def _start(self, site: NeuronLayer, error: float) -> Flaw | None:
        for share in (0.5, -0.5, 1.0, -1.0):
            firing = self._shifted(share)[site]
            flaw = Flaw(
                "activation",
                f"fire {abs(share):g} of a threshold {'later' if share > 0 else 'earlier'} than the reference's "
                "activation steps up.",
                f"Start the membrane {abs(share):g} of a threshold {'higher' if share > 0 else 'lower'}, as built and "
                "after a reset. Rounding to the nearest level needs it at half the threshold.",
                error,
                words=r"self\.(mem|v|u|pot).* = .*(\d|zeros|full)" "\n" r"self\..* = .*(0\b|zeros|full)",
            )
            if mended := self._if_mended(site, firing, firing.output, flaw):
                return mended
        return None

    def _ratio(self, site: NeuronLayer) -> float:
        return (self._spike(site) / self._level(site) if site in self.targets and self._level(site) else 1.0) or 1.0

    @functools.cached_property
    def _rescaled(self) -> dict[NeuronLayer, Firing]:
        return self.drive(self.is_pulsed, lambda site, ramp: ramp * self._ratio(site))

    @functools.cached_property
    def _without_gain(self) -> dict[NeuronLayer, Firing]:
        return self.drive(self.is_pulsed, lambda site, ramp: ramp * site.gain)

    def _step(self, site: NeuronLayer, error: float) -> Flaw | None:
        if abs(self._ratio(site) - 1) < 1e-4:
            return None
        flaw = Flaw(
            "activation",
            "have spikes of another size than the step between the reference's levels.",
            "Load the reference's threshold, and make one spike that threshold over the number of levels.",
            error,
            port_does=f"{site.module}: a spike adds {self._spike(site):.5g}",
            reference_does=f"its levels are {self._level(site):.5g} apart",
            words="thresh.*/\nthresh",
        )
        firing = self._rescaled[site]
        if mended := self._if_mended(site, firing, firing.output / self._ratio(site), flaw):
            return mended
        firing = self._without_gain[site]
        fix = "Weigh each spike by the step between levels: the threshold over the number of levels."
        unweighted = replace(flaw, cause="scale", fix=fix, words="return")
        return self._if_mended(site, firing, firing.output / self._ratio(site), unweighted) or flaw

    def _reset(self, site: NeuronLayer, error: float) -> Flaw | None:
        """A neuron that is set to zero on firing is told by simulating one."""
        firing, ramp, steps = self.driven[False][site], self.ramps[site], self.stepper.steps
        if not (spike := firing.largest * self.stepper.unit):
            return None
        for start in (0.0, 0.5):
            membrane, count = torch.full_like(ramp, start), torch.zeros_like(ramp)
            for _ in range(steps):
                membrane += ramp / steps / spike
                count += membrane >= 1
                membrane[membrane >= 1] = 0
            if float((count.clamp(max=float(firing.spikes.max())) == firing.spikes).double().mean()) > 0.95:
                return Flaw(
                    "activation",
                    "are set to zero when they fire, and lose the charge above the threshold. More steps don't help.",
                    "Subtract the threshold on firing. In SpikingJelly that is `v_reset=None`.",
                    error,
                    confirmed=True,
                    words=r"1(\.0*)? - |where|masked_fill|reset",
                    settings=(("v_reset", "None"),),
                )
        return None

    def _unknown(self, site: NeuronLayer, error: float) -> Flaw:
        output, ramp = self._firing(site).output, self.ramps[site]
        wanted = self.targets[site].nearest(ramp, output)
        worst = int((output - wanted).abs().argmax())
        return Flaw(
            "activation",
            "do not add up to the reference's activation, by more than further steps would mend.",
            "Integrate with no leak, subtract the threshold on firing, and weigh each spike by the threshold.",
            error,
            port_does=f"{site.module}: a total current of {ramp[worst]:.4g} gives {output[worst]:.4g}",
            reference_does=f"gives {wanted[worst]:.4g}",
            words=r"self\.(mem|v|u|pot).*\+" "\n" r"self\.(mem|v|u|pot).* = [a-z]",
        )


def _ramp(target: SpikeTarget | None, real: Firing, ceiling: float) -> torch.Tensor:
    reach = max(float(real.current.max()), ceiling, 1e-3)
    if target is not None and target.top < torch.inf:
        reach = target.top * 1.4
    # The offset keeps the ramp off the thresholds, which lie at simple fractions.
    return (torch.linspace(-0.15, 1.0, len(real.current), dtype=torch.float64) + 0.00317) * reach


def flaw_in_network(target: SpikeTarget, firing: Firing, unit: float) -> Flaw | None:
    """For neurons that pass on the ramp: what only the timing and size of their real input shows."""
    wanted = target.nearest(firing.current, firing.output)
    error = relative_error(firing.output, wanted)
    if not target.is_quantised:
        # However the current comes, spikes are paid for with charge. One may come from the starting membrane.
        if float((firing.output - firing.peak).max()) > firing.largest * unit * 1.001:
            return Flaw(
                "activation",
                "fire more than their input ever adds up to, so they lose negative charge. More steps don't help.",
                "Let the membrane fall below zero: don't clamp it, or the current that goes into it.",
                error,
                confirmed=True,
                words="clamp|relu|clip|maximum",
            )
        ceiling = firing.largest * firing.steps * unit
        lost = relative_error(wanted.clamp(max=ceiling), wanted) if ceiling else 0.0
        if lost <= CLIPPED:
            return None
        return Flaw(
            "activation",
            "saturate: firing at every step gives less than the reference's activation. More steps don't help.",
            "Set the threshold to the layer's largest activation, on inputs like those in port.toml.",
            error,
            confirmed=True,
            port_does=f"reaches {ceiling:.4g} at most, which costs {lost:.0%}",
            reference_does=f"reaches {float(wanted.max()):.4g}",
            words="thresh",
            is_inherent=False,
            is_approximation=True,
        )
    if operator.le(*target.miss(firing.current, firing.output, 0.0)):
        return None
    overshoots = not firing.inhibits and float((firing.output - wanted).max()) > 1e-4 * float(wanted.abs().max())
    if overshoots:
        problem = "fire on an early current that later steps take back, and can't take the spike back."
        fix = "Let the neurons fire negative spikes (ST-BIF), or allow for the error with `[tolerance] forward`."
    else:
        problem = "have not caught up with their input by the last step."
        fix = "Firings more steps, or allow for the error with `[tolerance] forward`."
    # Confirmed by the ramp: the same neurons are exact when their current comes evenly.
    return Flaw(
        "activation",
        problem,
        fix,
        error,
        confirmed=True,
        words=r"spike\w* =" "\n>=",
        is_inherent=overshoots,
        is_approximation=True,
    )
