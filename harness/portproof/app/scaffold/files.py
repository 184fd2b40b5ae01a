"""The text of a new port's three files."""

from __future__ import annotations

import json
import keyword
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Code:
    """How one side makes its model."""

    imports: str
    build: str  # the body of build()
    forward: str = ""  # a whole function, where the default call won't do


EXAMPLE_INPUTS = ({"name": "x", "shape": [2, 32, 32, 3], "dtype": "float32"},)
EXAMPLE_REFERENCE = Code(
    "import keras",
    'return keras.Sequential([keras.layers.Conv2D(8, 3, activation="relu"), keras.layers.GlobalAveragePooling2D()])',
)
EXAMPLE_PORT = Code(
    "from torch import nn",
    "return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())",
)
EMPTY_PORT = Code(
    "from torch import nn",
    "# Port a few layers at a time: `portproof compare --partial` says which comes next.\nreturn nn.Sequential()",
)

_FILE = '''\
"""{title}

Only build() is required. The other functions name the parameters that they need, which are filled by name.
"""

{imports}


def build():
    """Your real set-up, with its initialisation and loading. Returns model, or (model, optimizer)."""
{build}


{forward}


# def losses(model, {inputs}, y):
#     """Switches on the checks of losses and gradients. Add [targets.y] to port.toml."""
#     return {{"total": {loss}}}


# def preprocess(path):
#     """Switches on the check of preprocessing: one of port.toml's `samples` as an input, with no batch axis."""
#     ...
'''

_SETTINGS = """\
# samples = ["images/*.jpg"]     # files for preprocess()
# require = ["losses"]           # checks that may not be skipped

{reference}
# One table for each input: in the reference's layout, batch axis included.
{inputs}
# [targets.y]                    # as an input, but only for losses() and step()
# shape = [{batch}, 8]

# [[accept]]                     # a known difference: still reported, no longer failing
# cause = "norm-momentum"
# at = "features.*"
# reason = "The port is for inference only."
"""


def example() -> dict[str, str]:
    return texts(EXAMPLE_REFERENCE, EXAMPLE_PORT, EXAMPLE_INPUTS)


def texts(
    reference: Code, port: Code, inputs: Sequence[Mapping[str, Any]], settings: Mapping[str, str] | None = None
) -> dict[str, str]:
    """`settings` are those under [reference]."""
    names = ", ".join(spec["name"] for spec in inputs)
    call = f"model({names})"
    training_call = f"model({names if len(inputs) == 1 else f'[{names}]'}, training=True)"
    return {
        "reference.py": _python(
            "The original.", reference, names, training_call.replace("True", "training"),
            f"keras.losses.MeanSquaredError()(y, {training_call})",
        ),
        "port.py": _python("The port.", port, names, call, f"nn.functional.mse_loss({call}, y)"),
        "port.toml": _SETTINGS.format(
            reference=_reference_table(settings or {}),
            inputs="\n".join(map(_input_table, inputs)),
            batch=(inputs[0].get("shape") or [2])[0],
        ),
    }  # fmt: skip


def identifier(name: str) -> str:
    """An input's name as a function's parameter."""
    return re.sub(r"\W|^(?=\d)", "_", name) + "_" * keyword.iskeyword(name)


def _python(title: str, code: Code, inputs: str, call: str, loss: str) -> str:
    example_forward = (
        f"# def forward(model, training, {inputs}):\n"
        '#     """Only if calling the model on the inputs in order won\'t do."""\n'
        f"#     return {call}"
    )
    return _FILE.format(
        title=title,
        imports=code.imports,
        build=textwrap.indent(code.build, "    "),
        forward=code.forward or example_forward,
        inputs=inputs,
        loss=loss,
    )


def _reference_table(settings: Mapping[str, str]) -> str:
    examples = {
        "python": '"old-env/bin/python"  # the author\'s own environment; default: this one',
        "checkpoint": '"model.ckpt"      # restored once the variables exist',
    }
    lines = [f"{key} = {quoted(value)}" for key, value in settings.items()]
    lines += [f"# {key} = {text}" for key, text in examples.items() if key not in settings]
    return "\n".join(["[reference]", *lines, ""])


def _input_table(spec: Mapping[str, Any]) -> str:
    header = f"[inputs.{spec['name'] if spec['name'].isascii() else quoted(spec['name'])}]"
    if spec.get("file"):
        return f"{header}\nfile = {quoted(spec['file'])}\n"
    lines = [header, f"shape = {list(spec['shape'])}", f"dtype = {quoted(spec['dtype'])}"]
    if spec.get("range"):
        lines.append(f"range = {[int(bound) if bound == int(bound) else bound for bound in spec['range']]}")
    else:
        lines.append("# range = [0, 255]               # half-open; default for floats: standard normal")
    return "\n".join([*lines, ""])


def quoted(text: str) -> str:
    """As a string of TOML or of Python."""
    return json.dumps(text, ensure_ascii=False)
