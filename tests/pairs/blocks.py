"""The pieces of a network. Each adds its lines to both sides, and offers the faults that would change its result."""

from __future__ import annotations

from pairs.draft import Draft

# Keras's layer, PyTorch's module, and its functional spellings.
ACTIVATIONS = {
    "relu": ("ReLU()", "nn.ReLU(inplace=True)", ("F.relu(x)", "x.relu_()", "x.clamp(min=0)")),
    "leaky": ("LeakyReLU(0.2)", "nn.LeakyReLU(0.2)", ("F.leaky_relu(x, 0.2)", "torch.where(x > 0, x, 0.2 * x)")),
    "swish": ('Activation("swish")', "nn.SiLU()", ("F.silu(x)", "x * torch.sigmoid(x)")),
    "gelu": ('Activation("gelu")', "nn.GELU()", ("F.gelu(x)", "0.5 * x * (1 + torch.erf(x / 2**0.5))")),
    "tanh": ('Activation("tanh")', "nn.Tanh()", ("torch.tanh(x)", "x.tanh()")),
    "elu": ("ELU()", "nn.ELU()", ("F.elu(x)", "F.elu(x, alpha=1.0)")),
}


def activation(d: Draft) -> None:
    name, other = d.random.sample(sorted(ACTIVATIONS), 2)
    d.keras(ACTIVATIONS[name][0])
    module, spellings = ACTIVATIONS[other if d.fault("other activation", "activation") else name][1:]
    if name == "leaky" and d.fault("default slope", "activation"):
        module, spellings = "nn.LeakyReLU()", ("F.leaky_relu(x)",)
    if d.fault("activation left out", "missing-layer", "activation"):
        module, spellings = "nn.Identity()", ("x",)
    d.either(module, spellings[int(d.random.random() * len(spellings))])


def linear(d: Draft, width: int, *, before_activation: bool = False) -> None:
    """A convolution on images, a dense layer on the rest."""
    bias = d.chance(0.7)
    port_bias = bias != (before_activation and d.fault("bias on one side", "bias"))
    if d.is_image:
        _convolution(d, width, bias, port_bias, stride=1)
    else:
        d.keras(f"Dense({width}, use_bias={bias})")
        layer = d.module(f"nn.Linear({d.width}, {width}, bias={port_bias})")
        d.torch(d.pick(f"x = {layer}(x)", f"x = {layer}(x)", f"x = F.linear(x, {layer}.weight, {layer}.bias)"))
    d.width = width


def _convolution(d: Draft, width: int, bias: bool, port_bias: bool, stride: int) -> None:
    kernel = d.pick(1, 3, 3, 3, 5) if stride == 1 else d.pick(3, 5)
    dilation = 2 if kernel == 3 and stride == 1 and min(d.size) > 4 and d.chance(0.3) else 1
    depthwise = width == d.width and kernel > 1 and d.chance(0.4)
    settings = f'{kernel}, strides={stride}, padding="same", dilation_rate={dilation}, use_bias={bias}'
    d.keras(f"DepthwiseConv2D({settings})" if depthwise else f"Conv2D({width}, {settings})")

    if dilation > 1 and d.fault("dilation left out", "stride"):
        dilation = 1
    offers_reflection = kernel > 1 and stride == 1 and min(d.size) > 4
    mode = ', padding_mode="reflect"' if offers_reflection and d.fault("reflected border", "padding") else ""
    if stride == 1 and d.fault("other kernel size", "layer-shape"):
        kernel += 2
    padding = d.pick(str(dilation * (kernel // 2)), '"same"')
    if stride > 1:
        padding = str(kernel // 2)
        if any(size % 2 == 0 for size in d.size) and not d.fault("symmetric padding", "padding"):
            pads = [pad for size in d.size[::-1] for pad in (kernel // 2 - 1 + size % 2, kernel // 2)]
            d.torch(f"x = F.pad(x, {tuple(pads)})")
            padding = "0"
        d.size = tuple((size + 1) // 2 for size in d.size)
    options = f"dilation={dilation}, groups={width if depthwise else 1}, bias={port_bias}{mode}"
    d.torch(f"x = {d.module(f'nn.Conv2d({d.width}, {width}, {kernel}, {stride}, {padding}, {options})')}(x)")


def norm(d: Draft) -> None:
    kind = d.pick("batch", "batch", "group") if d.is_image else "layer" if d.size else d.pick("batch", "layer")
    epsilon, momentum, by_hand = d.pick(1e-3, 1e-3, 1e-2), d.pick(0.99, 0.95), d.chance(0.4)
    eps = 1e-5 if d.fault("default epsilon", "norm-epsilon") else epsilon
    if kind == "batch":
        d.keras(f"BatchNormalization(epsilon={epsilon}, momentum={momentum})")
        share = momentum if d.fault("momentum not flipped", "norm-momentum") else round(1 - momentum, 2)
        code = f"nn.BatchNorm{2 if d.is_image else 1}d({d.width}, eps={eps}, momentum={share})"
    elif kind == "group":
        d.keras(f"GroupNormalization(2, epsilon={epsilon})")
        groups = 1 if d.fault("other groups", "norm-statistic", "layer-shape", "axis") else 2
        code = f"nn.GroupNorm({groups}, {d.width}, eps={eps})"
    else:
        d.keras(f"LayerNormalization(epsilon={epsilon})")
        unbiased = by_hand and d.fault("unbiased variance", "norm-statistic")
        code = f"Norm({d.width}, {eps}, unbiased={unbiased})" if by_hand else f"nn.LayerNorm({d.width}, eps={eps})"
    if not d.fault("norm left out", "missing-layer"):
        d.torch(f"x = {d.module(code)}(x)")


def plain(d: Draft, width: int | None = None) -> None:
    normed = d.chance(0.5)
    linear(d, width or d.pick(6, 8, 12), before_activation=not normed)
    if normed:
        norm(d)
    elif d.fault("extra norm", "extra-layer"):
        code = f"nn.BatchNorm2d({d.width})" if d.is_image else f"nn.LayerNorm({d.width})"
        d.torch(f"x = {d.module(code)}(x)")
    activation(d)


def residual(d: Draft) -> None:
    width, factor = d.width, d.pick(1, 1, 0.5)
    d.reference.append("skip = x")
    d.torch("skip = x")
    plain(d)
    linear(d, width)
    d.reference.append("x = skip + x" if factor == 1 else f"x = skip + {factor} * x")
    if factor != 1 and not d.fault("branch not scaled", "scale"):
        d.torch(f"x = x * {factor}")
    add = d.pick("x = x + skip", "x = skip + x", "x += skip", "x = torch.add(x, skip)")
    if not d.fault("skip lost", "wiring"):
        d.torch(add)


def branches(d: Draft) -> None:
    width, (first, second) = d.width, d.pick((4, 6), (6, 6), (8, 4))
    d.reference.append("fork = x")
    d.torch("fork = x")
    plain(d, first)
    d.reference.append("left, x = x, fork")
    d.torch("left, x = x, fork")
    d.width = width
    linear(d, second)
    d.keras("Concatenate()", "[left, x]")
    order = "x, left" if d.fault("concatenation swapped", "wiring") else "left, x"
    d.torch(f"x = torch.cat([{order}], dim={1 if d.is_image else -1})")
    d.width = first + second
    plain(d)


def dropout(d: Draft) -> None:
    rate, spatial = d.pick(0.1, 0.25, 0.4), d.is_image and d.chance(0.5)
    d.keras(f"SpatialDropout2D({rate})" if spatial else f"Dropout({rate})")
    rate = 1 - rate if d.fault("keep rate for drop rate", "dropout") else rate
    suffix = "2d" if spatial and not d.fault("cells dropped for channels", "dropout") else ""
    if d.chance(0.5):
        d.torch(f"x = {d.module(f'nn.Dropout{suffix}({rate})')}(x)")
    else:
        mode = "" if d.fault("dropout always on", "mode", "dropout") else ", training=self.training"
        d.torch(f"x = F.dropout{suffix}(x, {rate}{mode})")
    plain(d)


def shrink(d: Draft) -> None:
    if min(d.size) < 6:
        return plain(d)
    how = d.pick("stride", "stride", "max", "avg", "smooth")
    if how == "stride":
        width = d.pick(6, 8)
        _convolution(d, width, True, True, stride=2)
        d.width = width
        return activation(d)
    if how == "smooth":
        d.keras('AveragePooling2D(3, strides=1, padding="same")')
        options = f"3, 1, 1, count_include_pad={d.fault('padding averaged in', 'pooling', 'padding')}"
        d.either(f"nn.AvgPool2d({options})", f"F.avg_pool2d(x, {options})")
    else:
        d.keras("MaxPooling2D(2)" if how == "max" else "AveragePooling2D(2)")
        how = {"max": "avg", "avg": "max"}[how] if d.fault("other pooling", "pooling") else how
        d.either(f"nn.{how.title()}Pool2d(2)", f"F.{how}_pool2d(x, 2)")
        d.size = tuple(size // 2 for size in d.size)
    return plain(d)


def grow(d: Draft) -> None:
    if max(d.size) > 12:
        return shrink(d)
    how = d.pick("nearest", "bilinear", "transposed")
    d.size = tuple(2 * size for size in d.size)
    if how == "transposed":
        d.keras('Conv2DTranspose(6, 3, strides=2, padding="same")')
        if d.fault("transposed the usual way", "padding"):
            d.torch(f"x = {d.module(f'nn.ConvTranspose2d({d.width}, 6, 3, 2, padding=1, output_padding=1)')}(x)")
        else:
            d.torch(f"x = {d.module(f'nn.ConvTranspose2d({d.width}, 6, 3, 2)')}(x)[:, :, :-1, :-1]")
        d.width = 6
        return plain(d)
    d.keras(f'UpSampling2D(2, interpolation="{how}")')
    corners = ", align_corners=True" if how == "bilinear" and d.fault("corners aligned", "resize") else ""
    how = {"nearest": "bilinear", "bilinear": "nearest"}[how] if d.fault("other resizing", "resize") else how
    options = f'scale_factor=2, mode="{how}"{corners}'
    d.either(f"nn.Upsample({options})", f"F.interpolate(x, {options})")
    return plain(d)


def gate(d: Draft) -> None:
    d.keras("GlobalAveragePooling2D(keepdims=True)", into="gate")
    d.keras(f'Dense({d.width}, activation="sigmoid")', "gate", "gate")
    d.keras("Multiply()", "[x, gate]")
    squash = "F.hardsigmoid" if d.fault("hard gate", "activation") else "torch.sigmoid"
    if d.chance(0.5):
        layer = d.module(f"nn.Linear({d.width}, {d.width})")
        d.torch(f"x = x * {squash}({layer}(x.mean((2, 3))))[:, :, None, None]")
    else:
        layer = d.module(f"nn.Conv2d({d.width}, {d.width}, 1)")
        d.torch(f"x = {squash}({layer}(F.adaptive_avg_pool2d(x, 1))) * x")


def recurrent(d: Draft) -> None:
    kind, both, width = d.pick("LSTM", "GRU", "RNN"), d.chance(0.4), d.pick(4, 6)
    layer = f"{'SimpleRNN' if kind == 'RNN' else kind}({width}, return_sequences=True)"
    d.keras(f"Bidirectional(layers.{layer})" if both else layer)
    options = ', nonlinearity="relu"' if kind == "RNN" and d.fault("relu cell", "recurrent", "activation") else ""
    transposes = d.chance(0.3)
    batch_first = not transposes and not d.fault("batch taken for time", "recurrent", "axis", "layout", "batch-mixing")
    rnn = d.module(f"nn.{kind}({d.width}, {width}, batch_first={batch_first}, bidirectional={both}{options})")
    d.torch(f"x = {rnn}(x.transpose(0, 1))[0].transpose(0, 1)" if transposes else f"x, _ = {rnn}(x)")
    d.width = width * (1 + both)


def attention(d: Draft) -> None:
    width, causal, style = d.width, d.chance(0.4), d.pick("module", "fused", "by hand")
    d.keras(f"MultiHeadAttention(2, {width // 2})", f"x, x, use_causal_mask={causal}", "mixed")
    d.reference.append("x = x + mixed")
    causal = causal and not d.fault("causal mask left out", "mask")
    future = "torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)"
    heads = 1 if d.fault("other head count", "layout", "layer-shape") else 2
    if style == "module":
        layer = d.module(f"nn.MultiheadAttention({width}, {heads}, batch_first=True)")
        d.torch(f"x = x + {layer}(x, x, x, attn_mask={future if causal else None})[0]")
        return
    if style == "fused":
        fused = d.module(f"nn.Linear({width}, {3 * width})")
        d.torch(
            f"q, k, v = {fused}(x).unflatten(2, (3, {heads}, -1)).permute(2, 0, 3, 1, 4)",
            f"mixed = F.scaled_dot_product_attention(q, k, v, is_causal={causal})",
        )
    else:
        for name in d.random.sample("qkv", 3):
            layer = d.module(f"nn.Linear({width}, {width})")
            d.torch(f"{name} = {layer}(x).unflatten(2, ({heads}, -1)).transpose(1, 2)")
        scale = "" if d.fault("scores not scaled", "scale") else " / q.shape[-1] ** 0.5"
        d.torch(f"scores = q @ k.transpose(2, 3){scale}")
        if causal:
            d.torch(f'scores = scores.masked_fill({future}, float("-inf"))')
        d.torch(f"mixed = scores.softmax({-2 if d.fault('softmax over queries', 'axis') else -1}) @ v")
    d.torch(f"x = x + {d.module(f'nn.Linear({width}, {width})')}(mixed.transpose(1, 2).flatten(2))")


def to_features(d: Draft) -> None:
    """Get rid of the axes of space or time."""
    axes = "(2, 3)" if d.is_image else "1"
    if d.is_image and d.size[0] * d.size[1] <= 64 and d.chance(0.6):
        d.keras("Flatten()")
        d.torch(d.pick("x = x.flatten(1)", "x = x.permute(0, 2, 3, 1).reshape(len(x), -1)"))
        d.width *= d.size[0] * d.size[1]
    elif d.size:
        d.keras(f"GlobalAveragePooling{len(d.size)}D()")
        how = "sum" if d.fault("summed, not averaged", "scale", "pooling") else "mean"
        how = "amax" if d.fault("largest, not averaged", "pooling") else how
        d.torch(f"x = x.{how}({axes})")
    d.is_image, d.size = False, ()


ON_VECTORS = (plain, plain, residual, branches, dropout)
ON_IMAGES = (plain, residual, branches, dropout, shrink, shrink, grow, gate)
ON_SEQUENCES = (plain, residual, dropout, recurrent, recurrent, attention, attention)
