"""TensorFlow's operations, in the terms of portproof_shared.scripts.flow."""

from typing import Any, Iterator, Tuple

from portproof_shared.scripts import flow

_BY_KIND = {
    flow.VIEW: "BatchToSpaceND Cast CheckNumerics DepthToSpace EnsureShape ExpandDims ExtractImagePatches Identity "
    "MirrorPad OneHot Pad PadV2 ReadVariableOp RefSwitch Reshape Snapshot SpaceToBatchND SpaceToDepth Squeeze "
    "StopGradient Switch Transpose Unpack",
    flow.SELECT: "Gather GatherV2 ReverseV2 Slice Split SplitV StridedSlice",
    flow.JOIN: "ConcatV2 Pack",
    flow.SUM: "Add AddV2 Sub",
    flow.SCALE: "Mul RealDiv",
    flow.PRODUCT: "BatchMatMul BatchMatMulV2 BatchMatMulV3 Conv Conv2D Conv2DBackpropInput Conv3D "
    "Conv3DBackpropInputV2 DepthwiseConv2dNative Einsum FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 MatMul "
    "ResourceGather SparseTensorDenseMatMul",
}
_KINDS = {name: kind for kind, names in _BY_KIND.items() for name in names.split()}
# These read only a shape, so their results are constants.
OF_SHAPE = frozenset(["OnesLike", "Rank", "Shape", "ShapeN", "Size", "VariableShape", "ZerosLike"])
_NO_OPERANDS = frozenset(
    [
        "alg",
        "axis",
        "begin",
        "block_shape",
        "concat_dim",
        "counter",
        "crops",
        "depth",
        "dim",
        "dimension",
        "dims",
        "end",
        "input_sizes",
        "k",
        "key",
        "multiples",
        "paddings",
        "perm",
        "pred",
        "reduction_indices",
        "seed",
        "shape",
        "size",
        "size_splits",
        "split_dim",
        "strides",
    ]
)


def kind_of(operation_type: str, reads_table: bool) -> str:
    if "Random" in operation_type or "TruncatedNormal" in operation_type:
        return flow.RANDOM
    return flow.PRODUCT if reads_table and "Gather" in operation_type else _KINDS.get(operation_type, flow.OTHER)


def arguments(definition: Any, count: int, attribute: Any) -> Iterator[Tuple[str, Any]]:
    """The name of each of an operation's inputs, with its position or its slice among them all."""
    start = 0
    for argument in definition.input_arg:
        if argument.number_attr or argument.type_list_attr:
            length = (
                attribute(argument.number_attr) if argument.number_attr else len(attribute(argument.type_list_attr))
            )
            yield argument.name, slice(start, start + length)
        else:
            length = 1
            yield argument.name, start
        start += length
    assert start == count


def operand_positions(named: Any) -> Iterator[int]:
    for name, at in named:
        if name not in _NO_OPERANDS:
            yield from range(at.start, at.stop) if isinstance(at, slice) else [at]


def described(tensor: Any) -> Tuple[flow.Shape, str]:
    dtype = tensor.dtype.base_dtype
    kind = "float" if dtype.is_floating or dtype.is_complex else "int" if dtype.is_integer or dtype.is_bool else "other"
    return (None,) if tensor.shape.ndims is None else tuple(tensor.shape.as_list()), kind
