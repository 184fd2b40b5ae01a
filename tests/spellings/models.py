"""Small models in their plainest spelling, and the faults that can be planted in them."""

import torch

from spellings.program import Term, call, terms, weight

ACTIVATIONS = {"relu": "{}.relu()", "tanh": "{}.tanh()", "sigmoid": "{}.sigmoid()", "silu": "F.silu({})"}
ROWS = 5  # of each table


class Builder:
    def __init__(self, random):
        self.random = random
        self.generator = torch.Generator().manual_seed(random.randrange(2**31))

    def model(self):
        """The result, and the input's line of port.toml."""
        x, spec = self.random.choice([self.vector, self.sequence, self.signal, self.image, self.fields])()
        for _ in range(self.random.randint(1, 3)):
            blocks = [self.layer, self.residual, self.gated, self.normed, self.branches, self.scaled]
            x = self.random.choice(
                blocks + ([self.attention] * 2 if len(x.shape) == 3 else [self.bilinear, self.cross])
            )(x)
        if len(x.shape) == 3:
            x = self.random.choice(
                [Term("token", "{}[:, 0]", x), Term("mean", "{}.mean(1)", x), call("{}.flatten(1)", x)]
            )
        return self.dense(x, self.random.choice([1, 2, 4])), spec

    def values(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def weight(self, *shape, **facts):
        return weight(self.values(*shape) * 0.5 + facts.get("gain", 0), **facts)

    def input(self, *shape):
        return Term("input", "x", value=self.values(*shape)), f"shape = {list(shape)}"

    def width(self):
        return self.random.choice([4, 4, 6, 8])

    def dense(self, x, width=None):
        width = width or self.width()
        product = Term("dense", "{} @ {}", x, self.weight(x.shape[-1], width))
        return product + self.weight(width, bias=True) if self.random.random() < 0.85 else product

    def activation(self, x):
        name = self.random.choice(list(ACTIVATIONS))
        return Term(name, ACTIVATIONS[name], x)

    def vector(self):
        return self.input(5, self.width())

    def sequence(self):
        return self.input(2, 3, self.width())

    def signal(self):
        x, spec = self.input(2, 3, 7)
        y = Term("conv1d", "F.conv1d({}, {})", x, self.weight(4, 3, 3)) + self.weight(4, 1, bias=True)
        return call("{}.transpose(1, 2)", self.activation(y)), spec

    def image(self):
        x, spec = self.input(2, 3, 5, 6)
        for width in (4, 6)[: self.random.randint(1, 2)]:
            y = Term("conv2d", "F.conv2d({}, {}, padding=1)", x, self.weight(width, x.shape[1], 3, 3))
            x = self.activation(y + self.weight(width, 1, 1, bias=True))
        return call("{}.mean(3).transpose(1, 2)", x), spec

    def fields(self):
        ids = Term("input", "x", value=torch.randint(ROWS, (6, 3), generator=self.generator))
        width, is_summed = self.random.choice([1, 2, 4]), self.random.random() < 0.4
        columns = [call(f"{{}}[:, {number}]", ids) for number in range(3)]
        found = [Term("lookup", "F.embedding({}, {})", column, self.weight(ROWS, width)) for column in columns]
        x = found[0] + found[1] + found[2] if is_summed else Term("cat", "torch.cat([{}, {}, {}], -1)", *found)
        return self.layer(x), f'shape = [6, 3]\ndtype = "int64"\nrange = [0, {ROWS}]'

    def layer(self, x):
        return self.activation(self.dense(x))

    def residual(self, x):
        return Term("add", "{} + {}", self.dense(self.layer(x), x.shape[-1]), x, skip=True)

    def gated(self, x):
        width = self.width()
        return self.dense(x, width) * Term("sigmoid", "{}.sigmoid()", self.dense(x, width))

    def normed(self, x):
        width = x.shape[-1]
        code = f"F.layer_norm({{}}, ({width},), {{}}, {{}}, 0.001)"
        return Term("norm", code, x, self.weight(width, gain=1), self.weight(width), eps=0.001)

    def scaled(self, x):
        return self.activation(x * self.weight(x.shape[-1], gain=1) + self.weight(x.shape[-1], bias=True))

    def branches(self, x):
        return self.layer(Term("cat", "torch.cat([{}, {}], -1)", self.layer(x), self.layer(x), branches=True))

    def attention(self, x):
        heads, size = self.random.choice([1, 2]), self.random.choice([2, 4])
        split = f"{{}}.unflatten(-1, ({heads}, {size})).transpose(1, 2)"
        q, k, v = (call(split, self.dense(x, heads * size)) for _ in range(3))
        scores = call(f"{{}} * {size**-0.5}", q @ call("{}.transpose(-1, -2)", k))
        mixed = call("{}.transpose(1, 2).flatten(2)", Term("softmax", "{}.softmax(-1)", scores) @ v)
        return Term("add", "{} + {}", self.dense(mixed, x.shape[-1]), x, skip=True)

    def bilinear(self, x):
        other, width = self.layer(x), self.width()
        form = Term("bilinear", "F.bilinear({}, {}, {})", x, other, self.weight(width, x.shape[1], other.shape[1]))
        return self.activation(form + self.weight(width, bias=True))

    def cross(self, x):
        product = Term("dense", "{} @ {}", x, self.weight(x.shape[1], 1))
        return Term("add", "{} + {}", x * product + self.weight(x.shape[1], bias=True), x, skip=True)


def faults(result, random):
    """Each as its name, a term, and the wrong term that takes its place."""
    for term in terms(result):
        first = term.operands[0] if term.operands else None
        if term.op in ACTIVATIONS:
            other = random.choice([name for name in ACTIVATIONS if name != term.op])
            yield "activation", term, Term(other, ACTIVATIONS[other], first)
            yield "no activation", term, first
            yield "factor", term, call("{} * 0.5", term.on(first))
        elif term.op == "add" and term.facts.get("skip"):
            yield "no skip", term, first
        elif term.op == "add" and term.operands[1].facts.get("bias"):
            yield "no bias", term, first
        elif term.op == "softmax":
            yield "softmax axis", term, call("{}.softmax(-2)", first)
        elif term.op == "norm":
            yield "epsilon", term, Term("norm", term.code.replace("0.001", "0.1"), *term.operands, eps=0.1)
        elif term.op == "token":
            yield "other token", term, call("{}[:, -1]", first)
        elif term.op == "mean":
            yield "maximum for mean", term, call("{}.amax(1)", first)
        elif term.op == "conv2d":
            padded = call('F.pad({}, (1, 1, 1, 1), "replicate")', first)
            yield "padding", term, call("F.conv2d({}, {})", padded, term.operands[1])
        elif term.op == "conv1d":
            yield "signal reversed", term, term.on(call("{}.flip(2)", first), term.operands[1])
        elif term.op == "dense":
            yield "stopped gradient", term, term.on(first, call("{}.detach()", term.operands[1]))
        elif term.op == "lookup":
            yield "ids off by one", term, term.on(call(f"({{}} + 1) % {ROWS}", first), term.operands[1])
