"""The types of operation that are known to be functions of their inputs alone. No other type is ever repeated.

TensorFlow's own mark, "stateless", will not do: `FractionalMaxPool` has it and is random, and so may any custom op.
"""

import functools
import re
from collections.abc import Callable


def _any_of(types: str) -> Callable[[str], bool]:
    pattern = re.compile("|".join(types.split()))
    return functools.cache(lambda op_type: pattern.fullmatch(op_type) is not None)


# Of their inputs' values, these read none.
reads_no_value = _any_of("Shape ShapeN Size Rank ZerosLike OnesLike TensorListLength TensorListElementShape")

# These only copy or rearrange values, and so never round. A cast rounds in the same way whenever it runs.
moves = _any_of(r"""
    Const Placeholder(WithDefault)? Identity IdentityN Snapshot StopGradient PreventGradient EnsureShape Cast
    XlaOptimizationBarrier Reshape Squeeze ExpandDims (Conjugate)?Transpose Tile BroadcastTo Fill Pack Unpack ConcatV2
    Split SplitV Slice StridedSlice TensorStridedSliceUpdate Pad PadV2 MirrorPad ReverseV2 ReverseSequence Roll
    Gather(V2|Nd)? Select SelectV2 OneHot TensorScatterUpdate DynamicPartition (Parallel)?DynamicStitch
    DepthToSpace SpaceToDepth BatchToSpace(ND)? SpaceToBatch(ND)? Extract(Image|Volume)Patches ResizeNearestNeighbor
    Diag(Part)? Matrix(Diag|DiagPart|SetDiag)(V\d)? MatrixBandPart Complex Real Imag Conj SparseToDense SparseReshape
    EmptyTensorList TensorList\w+ Optional\w+ FakeParam Ragged(Gather|Range|TensorTo\w+|TensorFromVariant)
""")

# The gradients of these find the input that won by comparing it with the result.
picks_winner = _any_of(r"Max Min MaxPool(V2|3D)? (Unsorted)?Segment(Max|Min)(V2)?")

# A change in the last digit of an input can make the results of these jump.
jumps = _any_of(r"""
    Equal NotEqual Greater(Equal)? Less(Equal)? ArgMax ArgMin TopKV2 InTopKV2 MaxPoolWithArgmax Bitcast
    Floor Ceil Round Rint Sign Angle Atan2 (Floor|Truncate)(Div|Mod) Mod
""")

_computes = _any_of(r"""
    Add AddV2 AddN Sub Neg Mul Div RealDiv (Mul|Div)NoNan Reciprocal Inv Square SquaredDifference Sqrt Rsqrt Pow
    Abs ComplexAbs Maximum Minimum ClipByValue Exp Expm1 Log Log1p Xdivy Xlogy Xlog1py A?(?i:sin|cos|tan)h?
    Erf Erfc Erfinv Ndtri Lgamma Digamma Bessel\w+ Cross IsFinite IsInf IsNan
    Relu Relu6 LeakyRelu Elu Selu Sigmoid Softplus Softsign (Log)?Softmax (Sparse)?SoftmaxCrossEntropyWithLogits
    Sum Mean Prod All Any EuclideanNorm L2Loss Cumsum Cumprod CumulativeLogsumexp
    MatMul BatchMatMul(V\d)? Einsum SparseTensorDense(MatMul|Add) BiasAdd Conv Conv[23]D(Backprop\w+)?
    DepthwiseConv2dNative(Backprop\w+)? AvgPool(3D)? FusedBatchNorm(V\d)? LRN I?R?FFT([23N]D)?
    Resize(Area|Bicubic|Bilinear) ScaleAndTranslate CropAndResize ImageProjectiveTransformV\d
    (Unsorted|Sparse)?Segment(Sum|Mean|Prod|SqrtN)(V2|WithNumSegments)? ScatterNd TensorScatter(Add|Sub|Max|Min)
    Cholesky MatrixInverse Matrix(Triangular)?Solve MatrixDeterminant
    Logical(And|Or|Not) Bitwise(And|Or|Xor) Invert (Left|Right)Shift Range LinSpace Where InvertPermutation
    Broadcast(Gradient)?Args ConcatOffset
    StatelessRandomGetKeyCounter(Alg)? Stateless(RandomUniform(Int|FullInt)?|RandomNormal|TruncatedNormal)(V2)?
""")


@functools.cache
def is_pure(op_type: str) -> bool:
    """The gradient of a known type counts too, since a forward pass may take gradients of its own."""
    own = re.sub(r"(Grad)+(V\d)?$", "", op_type)
    return any(known(own) for known in (reads_no_value, moves, picks_winner, jumps, _computes))
