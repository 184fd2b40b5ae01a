"""For each operation, a use of it with generated attributes. `g` is a `Generator`."""

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

raw = tf.raw_ops
CASES = {}


class Generator:
    """Seeded choices, and tensors that each have a weight of their own behind them."""

    def __init__(self, seed, weight):
        self.random, self.weight = np.random.RandomState(seed), weight

    def pick(self, *options):
        return options[self.random.randint(len(options))]

    def flag(self):
        return self.pick(False, True)

    def size(self, low=1, high=4):
        return int(self.random.randint(low, high + 1))

    def sizes(self, count, low=1, high=4):
        return [self.size(low, high) for _ in range(count)]

    def ids(self, high, *shape):
        return self.random.randint(0, high, shape).astype(np.int32)

    def reals(self, *shape, low=-1.0, high=1.0):
        return self.random.uniform(low, high, shape).astype(np.float32)

    def holding(self, values):
        """Exactly these values, whatever the weight is, and yet with a gradient."""
        weight = self.weight(np.shape(values))
        return np.float32(values) + (weight - tf.stop_gradient(weight))

    def x(self, *shape, **span):
        return self.holding(self.reals(*shape, **span))

    def tied(self, *shape):
        return self.holding(self.ids(3, *shape))

    def sparse(self, rows, columns, values=None):
        positions = np.argwhere(self.random.rand(rows, columns) < 0.4).tolist() or [[0, 0]]
        return tf.SparseTensor(positions, (values or self.x)(len(positions)), [rows, columns])

    def padding(self):
        return self.pick("SAME", "VALID")


def case(*types, gradient=True):
    def register(function):
        CASES.update({kind: (lambda g, kind=kind: function(g, getattr(raw, kind, kind)), gradient) for kind in types})

    return register


@case("Maximum", "Minimum")
def _(g, op):
    return [op(x=g.tied(4, 3), y=g.tied(*g.pick([3], [4, 3]))), op(x=1.0, y=g.tied(6)), op(x=g.tied(6), y=1.0)]


@case("ClipByValue")
def _(g, op):
    return op(t=g.tied(9), clip_value_min=g.pick(0.0, 0.5), clip_value_max=g.pick(1.0, 2.0))


@case("FloorDiv", gradient=False)
def _(g, op):
    return op(x=g.holding(np.arange(-10, 10)), y=g.pick(0.1, 0.2, -0.1))


@case("Range", gradient=False)
def _(g, op):
    start = tf.stop_gradient(g.holding(0.0))
    return [tf.range(start, 1.0, step) for step in (0.01, 0.02, 0.04)] + [tf.range(9, g.size(), -g.size())]


@case("Mul", gradient=False)
def _(g, op):
    kind, ids = g.pick(tf.int32, tf.uint32), tf.cast(g.x(8) * 1e5, tf.int32)
    narrow, small = tf.cast(ids, kind), tf.cast(tf.abs(ids) % 256, tf.uint8)
    hashed = narrow * tf.constant(1000003, kind) + tf.constant(2**31 - 1, kind)
    wide = [hashed, tf.bitwise.left_shift(narrow, 20), tf.bitwise.invert(narrow), tf.reduce_sum(small)]
    wide += [tf.argmax(g.x(3, 9), 1, tf.int32) * 2**30]
    return [tf.cast(each, tf.int64) for each in wide]


@case("Max", "Sum", "Mean", "Prod")
def _(g, op):
    axes = g.pick([0], [1, -1], [0, 1, 2])
    return op(input=g.tied(*g.sizes(3, 2)) + 1, axis=axes, keep_dims=g.flag())


@case("Min")
def _(g, op):
    empty = tf.stop_gradient(g.x(3, 4)[:, :0])
    return [op(input=g.tied(3, 4), axis=1), *(tf.tanh(f(empty, 1, g.flag())) for f in (tf.reduce_max, tf.reduce_min))]


@case("Cumsum", "Cumprod")
def _(g, op):
    return op(x=g.x(3, 4, low=0.5), axis=g.pick(0, -1), exclusive=g.flag(), reverse=g.flag())


@case("NthElement")
def _(g, op):
    return op(input=g.pick(g.x, g.tied)(3, 5), n=g.size(0, 4), reverse=g.flag())


@case("InTopKV2", gradient=False)
def _(g, op):
    return op(predictions=g.tied(6, 5), targets=g.ids(6, 6), k=g.size())


@case("Bucketize", gradient=False)
def _(g, op):
    return op(input=g.tied(4, 3) / 10, boundaries=sorted({g.pick(0.0, 0.1, 0.15, 0.2) for _ in range(3)}))


@case("BesselI0e", "BesselI1e", "Ndtri")
def _(g, op):
    return op(x=g.x(5, low=0.1, high=0.9))


@case("Cross")
def _(g, op):
    return op(a=g.x(3, 3), b=g.x(3, 3))


@case("SoftmaxCrossEntropyWithLogits")
def _(g, op):
    labels = np.eye(5)[g.ids(5, 4)] * g.pick(1.0, 0.9, g.ids(2, 4, 1), g.reals(4, 1, low=0, high=3))
    return op(features=g.x(4, 5), labels=g.holding(labels))[0]


@case("DenseCTCLoss")
def _(g, op):
    blank, lengths, frames = g.pick(0, 4), g.sizes(3, 0, 3), g.sizes(3, 5, 7)
    return tf.nn.ctc_loss(g.ids(4, 3, 3) + (not blank), g.x(3, 7, 5), lengths, frames, False, blank_index=blank)


@case("CTCLoss")
def _(g, op):
    labels = tf.sparse.from_dense(g.ids(3, 3, 3) + np.int32([1, 0, 0]))
    return tf.nn.ctc_loss(labels, g.x(7, 3, 6), None, g.sizes(3, 5, 7), blank_index=g.pick(0, -1))


@case("FakeQuantWithMinMaxArgs")
def _(g, op):
    low, high = g.pick((-0.8, 0.6), (0.1, 0.7), (-0.9, -0.2), (-6.0, 6.0))
    return op(inputs=g.x(5, 4), min=low, max=high, num_bits=g.size(2, 8), narrow_range=g.flag())


@case("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def _(g, op):
    each = [4] * (op is raw.FakeQuantWithMinMaxVarsPerChannel)
    low, high = g.x(*each, high=0.1), g.x(*each, low=0.2)
    return op(inputs=g.x(9, 4), min=low, max=high, num_bits=g.size(2, 8), narrow_range=g.flag())


@case("CropAndResize")
def _(g, op):
    boxes = np.concatenate([g.reals(4, 4, low=-0.2, high=1.2), [[0, 0, 1, 1]]])
    settings = {"method": g.pick("bilinear", "nearest"), "extrapolation_value": g.pick(0.0, 0.5)}
    image, size = g.x(2, 5, 7, 2), [g.pick(1, 3, 5), g.pick(1, 4, 7)]
    return op(image=image, boxes=g.holding(boxes), box_ind=g.ids(2, 5), crop_size=size, **settings)


@case("ImageProjectiveTransformV3")
def _(g, op):
    scales = np.float32([0.3, 0.3, 9, 0.3, 0.3, 9, 0.01, 0.01])
    return [
        op(
            images=g.x(2, 6, 5, 2),
            transforms=np.float32([1, 0, 0, 0, 1, 0, 0, 0]) + scales * g.reals(g.size(1, 2), 8),
            output_shape=g.sizes(2, 4, 7),
            fill_value=g.pick(0.0, 0.3),
            interpolation=g.pick("BILINEAR", "NEAREST"),
            fill_mode=mode,
        )
        for mode in ("CONSTANT", "REFLECT", "WRAP", "NEAREST")
    ]


@case("RGBToHSV")
def _(g, op):
    return op(images=g.x(1, 3, 4, 3, low=0.05))


@case("HSVToRGB", "AdjustHue", "AdjustSaturation", "AdjustContrastv2", gradient=False)
def _(g, op):
    amount = {raw.AdjustHue: "delta", raw.AdjustSaturation: "scale", raw.AdjustContrastv2: "contrast_factor"}
    given = {amount[op]: g.reals(low=0, high=1.5) - 0.7 * (op is raw.AdjustHue)} if op in amount else {}
    return [op(images=image, **given) for image in (g.x(2, 3, 4, 3, low=0), g.tied(1, 3, 4, 3) / 2.5)]


@case("Conv2D")
def _(g, op):
    axis, rate = g.pick(1, 2), g.size(1, 3)
    kernel = tf.expand_dims(g.x(g.size(), 2, 3), axis - 1)
    line = tf.space_to_batch(g.x(2, 12, 2), [rate], [[0, 0]])
    dilated = tf.batch_to_space(
        tf.squeeze(tf.nn.conv2d(tf.expand_dims(line, axis), kernel, 1, "VALID"), axis), [rate], [[0, 0]]
    )
    return [dilated, tf.nn.conv2d(g.x(2, 7, 8, 2), g.x(*g.sizes(2), 2, 3), g.sizes(2, 1, 3), g.padding())]


@case("Conv2DBackpropInput")
def _(g, op):
    axis, strides, padding, kernel = g.pick(1, 2), g.sizes(2, 1, 3), g.padding(), [g.size(2, 5)] * 2
    kernel[axis - 1] = 1
    x = tf.expand_dims(g.x(2, 5, 3), axis)
    sizes = [
        n * s + max(k - s, 0) * (padding == "VALID") for n, s, k in zip(x.shape[1:3], strides, kernel, strict=True)
    ]
    return tf.nn.conv2d_transpose(x, g.x(*kernel, 2, 3), [2, *sizes, 2], strides, padding)


@case("Conv2DBackpropFilter", "DepthwiseConv2dNativeBackpropFilter")
def _(g, op):
    forward = raw.Conv2D if op is raw.Conv2DBackpropFilter else raw.DepthwiseConv2dNative
    x, kernel, stride = g.x(2, 7, 8, 2), [*g.sizes(2), 2, 3], g.size(1, 3)
    settings = {"strides": [1, stride, stride, 1], "padding": g.padding()}
    shape = forward(input=x, filter=tf.zeros(kernel), **settings).shape
    return op(input=x, filter_sizes=kernel, out_backprop=g.x(*shape), **settings)


@case("FusedBatchNormGradV3")
def _(g, op):
    x, scale, training = g.x(2, 3, 4, 2), g.x(2), g.flag()
    stored = {} if training else {"mean": g.reals(2), "variance": g.reals(2, low=0.5)}
    with tf.GradientTape() as tape:
        tape.watch([x, scale])
        y = tf.sin(tf.compat.v1.nn.fused_batch_norm(x, scale, g.x(2), is_training=training, **stored)[0])
    return tape.gradient(y, [x, scale])


@case("MaxPool", "AvgPool")
def _(g, op):
    window = {"ksize": [1, *g.sizes(2), 1], "strides": [1, *g.sizes(2, 1, 3), 1], "padding": g.padding()}
    return op(**{"input" if op is raw.MaxPool else "value": g.x(2, 7, 6, 2)}, **window)


@case("MaxPoolV2", gradient=False)
def _(g, op):
    channels = [1, 1, 1, g.pick(2, 3)]
    return op(input=g.x(2, 3, 4, 6), ksize=channels, strides=channels, padding="VALID")


@case("Dilation2D")
def _(g, op):
    strides, rates = ([1, *g.sizes(2, 1, 2), 1] for _ in range(2))
    return op(
        input=g.x(2, 7, 6, 2), filter=g.x(*g.sizes(2, 1, 3), 2), strides=strides, rates=rates, padding=g.padding()
    )


@case("ExtractVolumePatches")
def _(g, op):
    ksizes, strides = ([1, *g.sizes(3, 1, 2), 1] for _ in range(2))
    return op(input=g.x(1, 3, 4, 3, 2), ksizes=ksizes, strides=strides, padding=g.padding())


@case("StridedSlice", "TensorStridedSliceUpdate")
def _(g, op):
    x, steps = g.x(5, 6), [g.pick(1, 2, -1, -2) for _ in range(2)]
    cut = {"begin": [g.size(0, 2), -2], "end": [4, g.size(-1, 1)], "strides": steps}
    cut |= {"begin_mask": g.size(0, 3), "end_mask": 3, "new_axis_mask": g.pick(0, 0, 2)}
    part = raw.StridedSlice(input=x, **cut)
    return part if op is raw.StridedSlice else op(input=x, value=g.x(*part.shape), **cut)


@case("XlaDynamicUpdateSlice", "XlaDynamicSlice", gradient=False)
def _(g, op):
    x, sizes, starts = g.x(5, 6), g.sizes(2), g.ids(6, 2)
    if op == "XlaDynamicSlice":
        return tf.function(lambda x: xla.dynamic_slice(x, starts, sizes), jit_compile=True, autograph=False)(x)
    return tf.function(xla.dynamic_update_slice, jit_compile=True, autograph=False)(x, g.x(*sizes), starts)


def _band(g):
    low = g.size(-2, 1)
    return {"k": g.pick(low, [low, g.size(low, 2)]), "align": g.pick("LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT")}


@case("MatrixDiagPartV3", "MatrixSetDiagV3", "MatrixDiagV3")
def _(g, op):
    x, band = g.x(2, *g.sizes(2, 3, 5)), _band(g)
    packed = tf.linalg.diag_part(x, padding_value=g.pick(0.0, 0.5), **band)
    if op is raw.MatrixDiagV3:
        sizes = g.pick({}, {"num_rows": x.shape[1], "num_cols": x.shape[2]})
        return tf.linalg.diag(g.x(*packed.shape), padding_value=g.pick(0.0, 2.0), **sizes, **band)
    return packed if op is raw.MatrixDiagPartV3 else tf.linalg.set_diag(x, g.x(*packed.shape), **band)


@case(*("TensorScatter" + how for how in ("Update", "Add", "Sub", "Min", "Max")))
def _(g, op):
    depth = g.size(1, 2)
    positions = g.ids(3, 5, depth)
    positions = np.unique(positions, axis=0) if op is raw.TensorScatterUpdate else positions
    return op(tensor=g.x(3, 4, 2), indices=positions, updates=g.x(len(positions), *[4, 2][depth - 1 :]))


@case(*("Segment" + how for how in ("Sum", "Mean", "Max", "Min", "Prod")))
def _(g, op):
    return op(data=g.x(6, *g.sizes(g.size(0, 2))), segment_ids=np.sort(g.ids(5, 6)))


@case(*("UnsortedSegment" + how for how in ("Sum", "Max", "Min", "Prod")))
def _(g, op):
    segments = g.ids(5, *g.pick([6], [6, 2])) - 1
    return tf.tanh(op(data=g.x(6, 2, 3), segment_ids=segments, num_segments=5))


@case(*(f"SparseSegment{how}{end}" for how in ("Sum", "Mean", "SqrtN") for end in ("", "WithNumSegments")))
def _(g, op):
    more = {"num_segments": 6} if "with_num" in op.__name__ else {}
    return op(data=g.x(5, 3), indices=g.ids(5, 7), segment_ids=np.sort(g.ids(4, 7)), **more)


@case("SparseFillEmptyRows")
def _(g, op):
    ids = g.sparse(5, 3, lambda count: g.ids(6, count).astype(np.int64))
    weights = ids.with_values(g.x(len(ids.values), low=0.1))
    settings = {"combiner": g.pick("sum", "mean", "sqrtn"), "max_norm": g.pick(None, 0.8)}
    return tf.nn.safe_embedding_lookup_sparse(g.x(6, 4), ids, weights, default_id=g.pick(None, 2), **settings)


@case("UniqueWithCounts", gradient=False)
def _(g, op):
    return list(op(x=g.tied(9)))


@case("SparseSoftmax")
def _(g, op):
    sparse = tf.sparse.reshape(tf.sparse.transpose(g.sparse(4, 6)), g.pick([-1, 3], [2, 3, 4]))
    soft = tf.sparse.softmax(sparse)
    return [soft.indices, soft.values, tf.sparse.reduce_sum(sparse, g.pick(0, [0, -1]), g.flag())]


@case("DenseBincount", "Bincount", gradient=False)
def _(g, op):
    values = tf.cast(g.tied(*g.pick([7], [2, 5])), tf.int32)
    if op is raw.Bincount:
        return op(arr=values, size=g.size(), weights=g.pick(g.x(*values.shape), tf.zeros([0])))
    binary = g.flag()
    weights = tf.zeros([0]) if binary or g.flag() else g.x(*values.shape)
    return op(input=values, size=g.size(), weights=weights, binary_output=binary)


@case("Svd")
def _(g, op):
    values, left, right = tf.linalg.svd(g.x(2, *g.sizes(2, 2)))
    return [tf.linalg.svd(g.x(*g.sizes(2, 2)), compute_uv=False), values, tf.matmul(left, right, transpose_b=True)]


@case("Qr")
def _(g, op):
    return list(op(input=g.x(g.size(4, 5), g.size(2, 3))))


@case("SelfAdjointEigV2")
def _(g, op):
    values, vectors = op(input=g.x(2, 3, 3))
    return [values, tf.square(vectors)]
