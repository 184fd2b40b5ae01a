"""TensorFlow's operation types, as the worker and the twin must both know them. No imports."""

# What each draws, in the words of Marks.draw.
DRAWS = {
    "RandomUniform": "uniform",
    "StatelessRandomUniform": "uniform",
    "StatelessRandomUniformV2": "uniform",
    "RandomStandardNormal": "normal",
    "StatelessRandomNormal": "normal",
    "StatelessRandomNormalV2": "normal",
    "TruncatedNormal": "truncated",
    "StatelessTruncatedNormal": "truncated",
    "StatelessTruncatedNormalV2": "truncated",
}
CALLS = frozenset(["PartitionedCall", "StatefulPartitionedCall"])
LOOPS = frozenset(["While", "StatelessWhile"])
BRANCHES = frozenset(["If", "StatelessIf", "Case", "StatelessCase"])
WRITES = frozenset(
    ["Assign", "AssignAdd", "AssignSub", "AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"]
)
# TensorFlow 1's loops and conditions.
ROUTING = frozenset(["Enter", "Exit", "Merge", "NextIteration", "Switch"])
# The stored graph's own sources.
SOURCES = frozenset(["Const", "Input", "Variable"])

# Those with a rule in portproof.frontends.twin. For any other, the worker stores what TensorFlow computed.
_RULES = """
Abs AccumulateNV2 Acos Acosh Add AddN AddV2 All Angle Any ArgMax ArgMin Asin Asinh Atan Atan2 Atanh AvgPool AvgPool3D
AvgPool3DGrad AvgPoolGrad BatchMatMul BatchMatMulV2 BatchMatMulV3 BatchToSpaceND BiasAdd BiasAddGrad BiasAddV1
BitwiseAnd BitwiseOr BitwiseXor BlockLSTM BroadcastArgs BroadcastGradientArgs BroadcastTo Cast Ceil CheckNumerics
Cholesky ClipByValue Complex ComplexAbs Concat ConcatOffset ConcatV2 Conj Conv2D Conv2DBackpropInput Conv3D
Conv3DBackpropInputV2 Cos Cosh Cumprod Cumsum CumulativeLogsumexp DeepCopy DepthToSpace DepthwiseConv2dNative
DepthwiseConv2dNativeBackpropInput Diag DiagPart Digamma Div DivNoNan DynamicPartition DynamicStitch Einsum Elu
EluGrad EmptyTensorList EnsureShape Equal Erf Erfc Erfinv EuclideanNorm Exp ExpandDims Expm1 ExtractImagePatches FFT
FFT2D FFT3D Fill Floor FloorDiv FloorMod FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 GRUBlockCell Gather GatherNd
GatherV2 Greater GreaterEqual IFFT IFFT2D IFFT3D IRFFT IRFFT2D IRFFT3D Identity IdentityN Imag Inv Invert
InvertPermutation IsFinite IsInf IsNan L2Loss LRN LSTMBlockCell LeakyRelu LeakyReluGrad LeftShift Less LessEqual
Lgamma LinSpace ListDiff Log Log1p LogMatrixDeterminant LogSoftmax LogicalAnd LogicalNot LogicalOr LoopCond LowerBound
MatMul MatrixBandPart MatrixDeterminant MatrixDiag MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3 MatrixDiagV2
MatrixDiagV3 MatrixInverse MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3 MatrixSolve MatrixTriangularSolve Max MaxPool
MaxPool3D MaxPool3DGrad MaxPoolGrad MaxPoolV2 MaxPoolWithArgmax Maximum Mean Min Minimum MirrorPad Mod Mul MulNoNan
Neg NotEqual OneHot OnesLike Pack Pad PadV2 PlaceholderWithDefault Pow PreventGradient Print Prod RFFT RFFT2D RFFT3D
Range Rank ReadVariableOp Real RealDiv Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad Reshape ResizeArea
ResizeBicubic ResizeBilinear ResizeBilinearGrad ResizeNearestNeighbor ResizeNearestNeighborGrad ResourceGather
ResourceGatherNd ReverseSequence ReverseV2 RightShift Rint Roll Round Rsqrt RsqrtGrad ScaleAndTranslate ScatterNd
SegmentMax SegmentMean SegmentSum Select SelectV2 Selu SeluGrad Shape ShapeN Sigmoid SigmoidGrad Sign Sin Sinh Size
Slice Snapshot Softmax SoftmaxCrossEntropyWithLogits Softplus SoftplusGrad Softsign SoftsignGrad SpaceToBatchND
SpaceToDepth SparseDenseCwiseAdd SparseDenseCwiseDiv SparseDenseCwiseMul SparseSoftmaxCrossEntropyWithLogits
SparseTensorDenseAdd SparseTensorDenseMatMul SparseToDense Split SplitV Sqrt SqrtGrad Square SquaredDifference Squeeze
StopGradient StridedSlice StridedSliceGrad Sub Sum Tan Tanh TanhGrad TensorArrayConcatV3 TensorArrayGatherV3
TensorArrayReadV3 TensorArrayScatterV3 TensorArraySizeV3 TensorArrayV3 TensorArrayWriteV3 TensorListConcatV2
TensorListFromTensor TensorListGather TensorListGetItem TensorListLength TensorListPopBack TensorListPushBack
TensorListReserve TensorListResize TensorListScatter TensorListScatterIntoExistingList TensorListScatterV2
TensorListSetItem TensorListStack TensorScatterAdd TensorScatterUpdate Tile TopKV2 Transpose TruncateDiv TruncateMod
Unpack UnsortedSegmentMax UnsortedSegmentSum UpperBound VariableShape Where Xdivy Xlog1py Xlogy ZerosLike
"""
KNOWN = frozenset(_RULES.split()).union(DRAWS, CALLS, LOOPS, BRANCHES, WRITES, ROUTING, SOURCES)


def tap_key(tap: str, output: int, execution: int) -> str:
    """Names a draw or an opaque result; an operation in a loop has one for each execution."""
    return "{}:{}#{}".format(tap, output, execution)
