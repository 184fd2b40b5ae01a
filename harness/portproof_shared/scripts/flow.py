"""The dataflow of a running script, and where in it the data ends and the model begins.

Two scripts seldom draw that line alike: one normalises in its loader and the other in its first layer; one ends its
model with a softmax and the other leaves that to the loss. So neither script's own functions are trusted to say. The
batch is what the weights first meet, and the outputs are what the last weights give.
"""

import collections
import itertools
from typing import Any, Container, Dict, Iterable, Iterator, List, NamedTuple, Optional, Sequence, Set, Tuple

# The kinds of operation that the analysis tells apart. Each framework's watcher sorts its own into them.
VIEW = "view"  # the same values in another layout or type, or padded
SELECT = "select"  # some of the first operand's elements
JOIN = "join"  # concatenation
SUM = "sum"
SCALE = "scale"
PRODUCT = "product"  # convolution, matrix product, embedding, norm
RANDOM = "random"
OTHER = "other"

Shape = Tuple[Optional[int], ...]
_serial = itertools.count()


class Op:
    """One operation. `operands` are those of `reads` whose values matter, as against shapes, axes and seeds."""

    def __init__(self, kind: str, reads: Sequence["Value"], operands: Sequence["Value"], recipe: Any) -> None:
        self.serial = next(_serial)
        self.kind, self.reads, self.operands = kind, reads, operands
        self.recipe = recipe  # how its framework runs it again; has `frames`
        self.active = False
        self.in_backward = False  # part of a gradient that the loss itself reads
        self.in_setup = False  # it ran before there was an optimizer, so it belongs to the making of the data set
        self.in_training = False  # some loss that was minimised depends on it
        self.training: Optional[float] = None  # the share of the model that it ran in that was in training mode


class Value:
    """One tensor. It is `held` (made of variables alone), `active` (a model's result) or else data."""

    def __init__(self, shape: Shape, dtype: str, op: Optional[Op] = None, index: int = 0) -> None:
        self.shape, self.dtype, self.op, self.index = shape, dtype, op, index
        self.weights = 0  # a bit for each trainable weight that it depends on
        self.born = -1  # the serial number of the latest operation behind it that read a weight
        self.held = self.active = False
        self.carried = False  # a result of an earlier step, such as a recurrent state
        self.content: Any = None  # the variable of a held leaf; the tensor of data
        self.frames: Any = ()  # where the loader that gave it was made

    @property
    def is_data(self) -> bool:
        return not self.held and not self.active and len(self.shape) > 0 and self.dtype != "other"


# `meets` has the bits of the weights that an input meets first. A target meets only the model's results.
Slot = NamedTuple("Slot", [("value", Value), ("is_target", bool), ("meets", int), ("op", Op)])


def results(op: Op, outputs: Sequence[Tuple[Shape, str]]) -> List[Value]:
    """The values that an operation gives, from their shapes and types."""
    weights, held, data = 0, [], False
    for operand in op.operands:
        weights |= operand.weights
        op.active = op.active or operand.active
        data = data or operand.is_data
        if operand.held:
            held.append(operand)
        op.in_backward = op.in_backward or (operand.op is not None and operand.op.in_backward)
    # A mask or a scale on a weight leaves a weight.
    shapes = [operand.shape for operand in held if operand.weights]
    is_held = bool(held) and (not data or (op.kind != PRODUCT and all(shape in shapes for shape, _ in outputs)))
    op.active = op.active or (data and not is_held and (op.kind == PRODUCT or bool(weights)))
    values = [Value(shape, dtype, op, index) for index, (shape, dtype) in enumerate(outputs)]
    born = op.serial if shapes else max([operand.born for operand in op.operands], default=-1)
    for value in values:
        value.born = born
        value.weights, value.active, value.held = weights, op.active, is_held and not op.active
    return values


def ancestry(roots: Iterable[Value], stops: Container[Value] = (), also: Iterable[Op] = ()) -> List[Op]:
    """The operations that make the roots from the stops, and `also` with what those need, in the order they ran."""
    found = set(also)
    stack = list(roots) + [value for op in found for value in op.reads]
    while stack:
        value = stack.pop()
        if value.op is not None and value.op not in found and value not in stops:
            found.add(value.op)
            stack.extend(value.op.reads)
    return sorted(found, key=lambda op: op.serial)


def sources(value: Value, stops: Container[Value] = ()) -> Set[Value]:
    """All that a value is made of, as far back as the stops."""
    return {read for op in ancestry([value], stops) for read in op.reads}


def slots(ops: Iterable[Op]) -> List[Slot]:
    """The data that these operations bring to the model: its inputs, then its targets. Constants are among them."""
    contacts = [(op, value) for op in ops if op.active and not op.in_backward for value in op.operands]
    inputs: Dict[Value, Slot] = collections.OrderedDict()
    for op, value in contacts:
        if value.is_data and not any(operand.active for operand in op.operands):
            meets = max(op.operands, key=lambda operand: (len(operand.shape) * operand.held, operand.weights)).weights
            for whole in _behind_views(value):
                inputs.setdefault(whole, Slot(whole, False, meets, op))
    inputs = _gathered(inputs, 3, ())  # the steps of a sequence
    behind = {value: sources(value) for value in inputs}
    inputs = collections.OrderedDict(item for item in inputs.items() if behind[item[0]].isdisjoint(inputs))
    targets: Dict[Value, Slot] = collections.OrderedDict()
    for op, value in contacts:
        for raw in _as_loaded(value, inputs, op.kind == JOIN):
            targets.setdefault(raw, Slot(raw, True, 0, op))
    targets = _gathered(targets, 2, set().union(*behind.values()))  # the fields of one label
    known = set(inputs) | set(targets)
    return list(inputs.values()) + [
        slot for value, slot in targets.items() if value not in inputs and sources(value).isdisjoint(known)
    ]


def _behind_views(value: Value) -> Iterator[Value]:
    op = value.op
    if op is None or not op.operands:
        yield value
    elif op.kind == VIEW and op.operands[0].is_data and op.operands[0].shape != value.shape[1:]:
        yield from _behind_views(op.operands[0])
    elif op.kind == JOIN and all(_is_batch_in(part, value, len(op.operands)) for part in op.operands):
        for part in op.operands:
            yield from _behind_views(part)
    else:
        yield value


def _is_batch_in(part: Value, whole: Value, count: int) -> bool:
    """Batches are joined side by side, or two or three on end, as two views are. Samples are joined to make one."""
    is_on_end = count <= 3 and len(part.shape) == len(whole.shape) and part.shape[:1] != (1,)
    return part.is_data and (part.shape[0] == whole.shape[0] or is_on_end)


def _as_loaded(value: Value, inputs: Container[Value], keeps_noise: bool) -> Iterator[Value]:
    """The targets behind a value, before the loss has smoothed, masked or weighted them."""
    stack, seen = [value], set()
    while stack:
        value = stack.pop()
        if value in seen or value in inputs or value.held or value.active:
            continue
        seen.add(value)
        if not value.is_data:  # such as a count of the labels
            stack.extend(reversed(value.op.operands) if value.op and value.op.kind != RANDOM else ())
        elif value.op is None or _is_loaded(value, keeps_noise, inputs):
            yield from _behind_views(value)
        elif value.op.kind != RANDOM:
            stack.extend(reversed(value.op.operands))


def _is_loaded(value: Value, keeps_noise: bool, inputs: Container[Value]) -> bool:
    while value.op is not None:
        op = value.op
        if op.in_setup or _takes_samples(value) or _mixes_samples(op):
            return True
        if op.kind == RANDOM or not op.operands:
            return keeps_noise or op.kind != RANDOM
        # Pictures are normalised, and classes renumbered, wherever it suits the author.
        is_rescaled = op.kind in (SUM, SCALE) and (len(value.shape) > 3 or value.dtype == "int")
        is_rescaled = is_rescaled and all(other.shape != value.shape for other in op.operands[1:])
        is_collated = op.kind == JOIN and value.shape[:1] != op.operands[0].shape[:1]
        if is_collated:
            return True
        if not (op.kind in (VIEW, SELECT) or is_rescaled) or op.operands[0] in inputs or op.operands[0].held:
            return False
        value = op.operands[0]
    return True


def _takes_samples(value: Value) -> bool:
    """Whether it is some rows of a whole data set, and not of a batch under a mask."""
    op = value.op
    if op is None or op.kind != SELECT:
        return False
    whole, *indices = (each.shape for each in op.operands)
    return whole[1:] == value.shape[1:] and whole[:1] not in [shape[:1] for shape in (value.shape, *indices)]


def _mixes_samples(op: Op) -> bool:
    """Whether it adds a batch to the same in another order, as mixup does: a loader's work, wherever it is."""
    parts = [each.op.operands if each.op and each.op.kind == SCALE else [each] for each in op.operands]
    if op.kind != SUM or len(parts) != 2:
        return False
    return any(each.op is not None and each.op.kind == SELECT and each.op.operands[0] in parts[0] for each in parts[1])


def _gathered(found: Dict[Value, Slot], least: int, apart: Container[Value]) -> Dict[Value, Slot]:
    """Where so many slots are parts of one batch, that batch takes their place."""
    wholes = {}
    for value in found:
        if value.op is not None and value.op.kind == SELECT and value.op.operands[0].is_data:
            whole = value.op.operands[0]
            if value.shape[0] in whole.shape[:2] and whole not in apart:
                wholes[value] = next(_behind_views(whole))
    counts = collections.Counter(wholes.values())
    gathered: Dict[Value, Slot] = collections.OrderedDict()
    for value, slot in found.items():
        whole = wholes[value] if counts[wholes.get(value, value)] >= least and value in wholes else value
        gathered.setdefault(whole, slot._replace(value=whole))
    return gathered


def outputs(roots: Sequence[Value], learnt: int, stops: Container[Value]) -> List[Value]:
    """The results of the last operations that read one of the `learnt` weights, in an order that both sides share."""
    ops = ancestry(roots, stops)
    readers = collections.defaultdict(list)
    for op in ops:
        for value in op.operands:
            readers[value].append(op)
    made = collections.defaultdict(list)
    for value in dict.fromkeys(list(readers) + list(roots)):
        made[value.op].append(value)
    found: List[Value] = []
    followed: Set[Optional[Op]] = set()
    for op in reversed(ops):
        read = [each for each in op.operands if each.held and each.weights & learnt and not _is_penalty(each, op)]
        is_weighted = op.active and not op.in_backward and bool(read)
        if is_weighted and op not in followed:
            found += made[op][:1]
        if is_weighted or op in followed:
            followed.update(value.op for value in op.operands)
    for position, value in enumerate(found):
        # A norm that is spelt in arithmetic reads its last weight into an offset, and only then adds that in.
        for op in readers[value] if len(readers[value]) == 1 else ():
            if (op.kind == SUM and made[op] and _is_offset(value) and all(each.active for each in op.operands)) or (
                op.kind == JOIN
                and made[op]
                and len(op.operands) > 2
                and {v.weights for v in op.operands} == {value.weights}
            ):
                found[position] = made[op][0]
    return sorted(dict.fromkeys(found[::-1]), key=lambda value: sorted(size or 0 for size in value.shape[1:]))


def _is_penalty(value: Value, reader: Op) -> bool:
    """One number that sums up whole weights, on its way into the loss."""
    is_added = not value.shape and reader.kind not in (SCALE, PRODUCT)
    return is_added and any(each.weights and each.shape for each in sources(value))


def _is_offset(value: Value) -> bool:
    return value.op is not None and value.op.kind == SUM and value.op.operands[0].held
