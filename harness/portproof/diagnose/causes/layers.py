"""extra-layer and missing-layer: a layer that one side lacks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from portproof.diagnose import ways, windows
from portproof.diagnose.grafting import Difference, epsilons
from portproof.diagnose.places import where
from portproof.ir.code import number
from portproof.ir.lines import interleaved
from portproof.ir.node import Node
from portproof.ir.reference import Weight
from portproof.mapping import inputs
from portproof.mapping.alignment import Alignment
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.units import Unit
from portproof.mapping.words import kind_in_words
from portproof.report.text import some_of
from portproof.source.edits import Define, Edit

NORM = "norm"  # any normalisation may be one that has moved
_STORED = '''
class Normalization(nn.Module):
    """Keras's Normalization layer: a stored mean and variance for each channel."""

    def __init__(self, *shape):
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    def forward(self, x):
        return (x - self.mean) / self.variance.sqrt().clamp(min=1e-7)
'''


def explain(difference: Difference) -> Diagnosis | None:
    extra, missing = difference.unpaired()
    if extra and missing and extra[0].kind == missing[0].kind == "affine":
        return None
    if extra:
        unit = extra[0]
        found = only_in_port(difference, kind_in_words(unit), _weights(unit), tuple(each.site for each in extra))
        paired = difference.segment.alignment.pairer.partners
        if unit.site.kind == "recurrent" and any(
            other.site.origin.number == unit.site.origin.number for other in paired
        ):
            own = {
                **ways.named("one", ways.setting(unit.site, num_layers=1)),
                **ways.setting(unit.site, bidirectional=False),
            }
            return replace(
                found, fix="Lower num_layers, or set bidirectional=False: the reference has fewer.", ways=own
            )
        return replace(found, extra=_family(unit))
    if not missing:
        return None
    unit = next((unit for unit in missing if unit.kind != "affine"), missing[0])
    found, site = only_in_reference(difference, kind_in_words(unit), _weights(unit)), difference.site
    added: dict[str, Sequence[Edit]] = {}
    for name, module in _modules(difference, unit) if not difference.ours.steps else ():
        for way, edits in ways.first(ways.inserted(site.node, site.reader, "", module, name), 3).items():
            added[f"{module} {way}"] = [*[Define(edits[0].at, _STORED)] * (name == "normalise"), *edits]
    return replace(found, counterparts=(unit.site,), missing=_family(unit), ways=added)


def explain_weightless(difference: Difference) -> Diagnosis | None:
    ours, theirs = difference.ours, difference.theirs
    part = ours if ours.steps else theirs
    picks = (theirs if ours.steps else ours).having("select", "slice", "index", "index_select")
    if (ours.steps and theirs.steps) or not difference.has_same_inputs:
        return None
    if not part.is_norm and (picks or not part.having("pool", "reduce")):
        return None
    found = (only_in_port if part is ours else only_in_reference)(
        difference, "normalisation" if part.is_norm else "pooling"
    )
    return replace(found, extra=found.extra and NORM, missing=found.missing and NORM) if part.is_norm else found


def _family(unit: Unit) -> str:
    is_norm = unit.kind == "affine" and (unit.site.kind == "norm" or len(set(unit.leaves.values())) > 1)
    return NORM if is_norm else kind_in_words(unit)


def _weights(unit: Unit) -> str:
    return " with weights " + ", ".join(str(leaf.shape) for leaf in unit.weights[:2])


def only_in_port(difference: Difference, noun: str, detail: str = "", blamed: tuple[Node, ...] = ()) -> Diagnosis:
    """If the reference has it nearby, the two are later told as one change of order."""
    problem, does = (
        f"The port has a {noun} that the reference lacks: {{layers}}.",
        (f"has a {noun}{detail}", "has none"),
    )
    own = {**ways.removed(difference.ours.steps), **ways.named("alone", ways.removed(blamed))}
    return Diagnosis("extra-layer", problem, "Remove it.", *does, blamed, group=noun, extra=noun, ways=own)


def only_in_reference(difference: Difference, noun: str, detail: str = "") -> Diagnosis:
    names = ", ".join(dict.fromkeys(difference.theirs.side.node_name(node) for node in difference.theirs.steps[-3:]))
    problem, does = (
        f"The reference has a {noun} that the port lacks, at {{layers}}.",
        ("has none", f"has a {noun}{detail}"),
    )
    return Diagnosis(
        "missing-layer", problem, f"Add the counterpart of {names}: a {noun}{detail}.", *does, group=noun, missing=noun
    )


def _modules(difference: Difference, unit: Unit) -> Iterator[tuple[str, str]]:
    """A name and a constructor for each module that the reference's layer may be."""
    theirs, shape = difference.theirs, difference.site.node.shape
    if unit.kind == "linear":
        (out, reads, *window), bias = unit.kernel[0].shape, "" if unit.bias else ", bias=False"
        if unit.site.kind == "matmul":
            yield "dense", f"nn.Linear({reads}, {out}{bias})"
        elif unit.site.kind == "convolution":
            groups, kernel = unit.site.arguments["groups"], windows.one(unit.site.arguments["weight"].shape[2:])
            more = ', padding="same"' * (math.prod(window) > 1) + f", groups={groups}" * (groups > 1)
            yield "conv", f"nn.Conv{len(shape) - 2}d({reads * groups}, {out}, {kernel}{more}{bias})"
    elif unit.kind == "affine":
        width = unit.weights[0].size
        eps = "".join(f", eps={number(value)}" for _, _, value in itertools.islice(epsilons(theirs.nodes), 1))
        if not any(map(theirs.side.is_trainable, unit.weights)) and len(unit.weights) == 2:
            yield "normalise", f"Normalization({', '.join(map(str, [width, *[1] * (len(shape) - 2)]))})"
        if "mean" in unit.leaves.values():
            yield "norm", f"nn.BatchNorm{max(len(shape) - 2, 1)}d({width}{eps}, momentum=0.01)"
            return
        groups = min((node.size for node in theirs.having("reduce")), default=0) // max(shape[0], 1)
        if len(shape) > 3 and groups and width % groups == 0:
            yield "norm", f"nn.GroupNorm({groups}, {width}{eps})"
        yield "norm", f"nn.LayerNorm({width}{eps})"


def missing_outputs(alignment: Alignment, axes: inputs.Axes) -> Iterator[Diagnosis]:
    port, reference = alignment.port.graph, alignment.reference.graph
    for path in sorted(reference.outputs.keys() - inputs.paired_paths(port.outputs, reference.outputs, axes).keys()):
        problem = f"The reference has {len(reference.outputs)} outputs and the port has {len(port.outputs)}."
        node = reference.outputs[path]
        fix = f'Return output "{path}" too, of shape {node.shape}; or leave it out in the reference\'s forward().'
        yield Diagnosis(
            "missing-layer",
            problem,
            fix,
            blamed=(*port.outputs.values(),)[:1],
            counterparts=(node,),
            confirmed=True,
            group="output",
        )


def with_idle_module(diagnosis: Diagnosis, alignment: Alignment, weights: Mapping[str, Weight]) -> Diagnosis:
    """A missing layer is often built, and then left out of forward, or called for nothing."""
    graph, reference = alignment.port.graph, alignment.reference
    if diagnosis.cause != "missing-layer" or diagnosis.graft is None:
        return diagnosis
    used, names = {node.name for node in graph.leaves("weight")}, set(map(reference.node_name, diagnosis.counterparts))
    wanted = [sorted(weight.shape) for weight in reference.weights.values() if weight.layer in names]
    idle = [weight for weight in weights.values() if weight.name not in used and sorted(weight.shape) in wanted]
    layers = list(dict.fromkeys(weight.layer for weight in idle))
    read = {item.name: node.origin for node in graph.discarded for item in node.inputs if item.kind == "weight"}
    if calls := {weight.layer: read[weight.name] for weight in idle if weight.name in read}:
        last = max(calls.values(), key=lambda origin: origin.number)
        fix = f"The port calls {some_of(list(calls), 2)}, but no output depends on the result. Pass it on."
        return replace(diagnosis, fix=fix, places=interleaved([where(diagnosis), last.places[:1]]), ways={})
    if not layers:
        return diagnosis
    own = ways.inserted(diagnosis.graft.ours, diagnosis.graft.reader, f"self.{layers[0].rpartition('.')[2]}({{}})", "")
    fix = f"{diagnosis.fix} The port builds {some_of(layers, 2)}, of that shape, but never calls it."
    return replace(diagnosis, fix=fix, ways={**own, **diagnosis.ways})
