"""Rewrites TensorFlow's roundabout spellings into the single operations that a port would call."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from portproof.frontends.twin.stored import Body, Operation

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")


def tidy(body: Body, is_tensorflow_1: bool = False) -> Body:
    body = _mark_nan_blind(body) if is_tensorflow_1 else body
    return _zero_dropped_elements(_fuse_dilations(_mark_expanded(body)))


def _mark_nan_blind(body: Body) -> Body:
    """TensorFlow 1's maximum and minimum give their first operand where the second is NaN."""

    def marked(operation: Operation) -> Operation:
        is_extreme = operation.type in ("Maximum", "Minimum")
        return replace(operation, attrs={**operation.attrs, "nan_blind": True}) if is_extreme else operation

    return replace(body, operations=tuple(map(marked, body.operations)))


def _mark_expanded(body: Body) -> Body:
    """Note the windows that slide over an axis added just for them: they are one-dimensional."""
    expansions = {operation.name for operation in body.operations if operation.type == "ExpandDims"}

    def marked(operation: Operation) -> Operation:
        if "strides" not in operation.attrs:
            return operation
        data = operation.inputs[2 if "BackpropInput" in operation.type else 0][0]
        return replace(operation, attrs={**operation.attrs, "expanded": data in expansions})

    return replace(body, operations=tuple(map(marked, body.operations)))


def _fuse_dilations(body: Body) -> Body:
    """SpaceToBatchND, a convolution and BatchToSpaceND are one dilated convolution."""
    by_name = {operation.name: operation for operation in body.operations}
    readers = Counter(name for operation in body.operations for name, _ in operation.inputs)
    readers.update(ref[0] for ref in body.returns if ref)
    chains = {}
    for last in body.operations:
        chain = [last] if last.type == "BatchToSpaceND" else []
        while chain and chain[0].type != "SpaceToBatchND":
            before = by_name.get(chain[0].inputs[0][0])
            fits = before and before.type in (*_CONVOLUTIONS, "ExpandDims", "Squeeze", "BiasAdd", "SpaceToBatchND")
            chain = [before, *chain] if before and fits and readers[before.name] == 1 else []
        windows = [operation for operation in chain if operation.type in _CONVOLUTIONS]
        if len(windows) == 1 and windows[0].attrs["padding"] == "VALID" and set(windows[0].attrs["strides"]) == {1}:
            chains[last.name] = [_fused(operation, chain[0], last) for operation in chain]
    moved = {operation.name for chain in chains.values() for operation in chain}
    # The chain runs where its end stood, since the crops may be computed as late as that.
    kept = [chains.get(operation.name, [] if operation.name in moved else [operation]) for operation in body.operations]
    return replace(body, operations=tuple(operation for part in kept for operation in part))


def _fused(operation: Operation, first: Operation, last: Operation) -> Operation:
    if operation is first or operation is last:
        return replace(operation, type="Identity", inputs=operation.inputs[:1])
    if operation.type not in _CONVOLUTIONS:
        return operation
    inputs = (*operation.inputs, *first.inputs[1:], last.inputs[2])
    return replace(operation, inputs=inputs, attrs={**operation.attrs, "dilated": True})


def _zero_dropped_elements(body: Body) -> Body:
    """Sparse dropout removes elements, so each run has its own shapes. To a product, zeroing them is the same."""
    by_name = {operation.name: operation for operation in body.operations}
    readers: dict[str, list[tuple[Operation, int]]] = {}
    for operation in body.operations:
        for position, (name, _) in enumerate(operation.inputs):
            readers.setdefault(name, []).append((operation, position))
    returned = {ref[0] for ref in body.returns if ref}

    def only_multiplied(operation: Operation, position: int) -> bool:
        """Whether a result is only ever the positions (0) or the values (1) of a sparse product."""

        def allows(reader: Operation, at: int) -> bool:
            if reader.type == "Identity":
                return only_multiplied(reader, position)
            scales = reader.type == "SparseDenseCwiseMul" and only_multiplied(reader, 1)
            return at == position and (scales or reader.type == "SparseTensorDenseMatMul")

        uses = readers.get(operation.name, [])
        return bool(uses) and operation.name not in returned and all(allows(*use) for use in uses)

    changed: dict[str, list[Operation]] = {}
    for kept in body.operations:
        where = by_name.get(kept.inputs[0][0]) if kept.type == "Reshape" else None
        gathers = [reader for reader, at in readers.get(kept.name, ()) if reader.type == "GatherV2" and at == 1]
        if where is None or where.type != "Where" or len(gathers) != 2:
            continue
        for positions, values in (gathers, gathers[::-1]):
            if only_multiplied(positions, 0) and only_multiplied(values, 1):
                zeros = replace(values, name=f"{values.name}/zeros", type="ZerosLike", inputs=values.inputs[:1])
                chosen = (where.inputs[0], values.inputs[0], (zeros.name, 0))
                changed[positions.name] = [replace(positions, type="Identity", inputs=positions.inputs[:1])]
                changed[values.name] = [zeros, replace(values, type="SelectV2", inputs=chosen)]
    return replace(body, operations=tuple(new for old in body.operations for new in changed.get(old.name, [old])))
