"""The text of a new port's files."""

from __future__ import annotations

import json
import keyword
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from portproof.project import schema


@dataclass(frozen=True)
class Code:
    """How one side makes its model."""

    imports: str
    build: str  # the body of build()
    forward: str = ""  # a whole function, where the default call won't do
    settings: Mapping[str, str | list[str]] = field(default_factory=dict)  # of its table in port.toml
    todo: str = ""  # what the user must write before it runs


EXAMPLE_INPUTS = ({"name": "x", "shape": [2, 32, 32, 3], "dtype": "float32"},)
EXAMPLE_REFERENCE = Code(
    "import keras",
    'return keras.Sequential([keras.layers.Conv2D(8, 3, activation="relu"), keras.layers.GlobalAveragePooling2D()])',
)
EXAMPLE_PORT = Code(
    "from torch import nn",
    "return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())",
    todo="Put your models in the two build() functions",
)
EMPTY_PORT = Code(
    "from torch import nn",
    "# Port a few layers at a time: `portproof compare --partial` says which comes next.\nreturn nn.Sequential()",
    todo="Write build() in port.py",
)

_FILE = '''\
"""{title}

Only build() is required. The other functions name the parameters that they need, which are filled by name.
"""

{imports}


def build():
    """Your real set-up, with its initialisation and loading."""
{build}
    # To compare training too, name the model, define losses(), and end with:
{training}


{forward}


# def losses(model, {inputs}, y):
#     """Switches on the checks of losses and gradients. Add [targets.y] to port.toml."""
#     return {{"total": {loss}}}


# def step({trained}, {inputs}, y):
#     """Only if your step does more than this, such as clipping, accumulating or averaging."""
{step}


# def preprocess(path, training):
#     """Switches on the check of preprocessing: one of port.toml's `samples` as an input, with no batch axis."""
#     ...
'''
_REFERENCE_TRAINING = """\
from keras.optimizers import SGD, schedules
return model, SGD(schedules.ExponentialDecay(0.1, 1000, 0.5, staircase=True))"""
_PORT_TRAINING = """\
from torch.optim import SGD, lr_scheduler
optimizer = SGD(model.parameters(), 0.1)
return model, optimizer, lr_scheduler.StepLR(optimizer, 1000, 0.5)"""
_REFERENCE_STEP = """\
import tensorflow as tf
with tf.GradientTape() as tape:
    loss = losses(model, {}, y)["total"]
optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))"""
_PORT_STEP = """\
optimizer.zero_grad()
losses(model, {}, y)["total"].backward()
optimizer.step()
scheduler.step()"""

_SETTINGS = """\
#:schema {schema}
# samples = ["images/*.jpg"]     # files for preprocess()
# require = ["losses"]           # checks that may not be skipped

{reference}
{port}
# One table for each input: in the reference's layout, batch axis included.
{inputs}
# [targets.y]                    # as an input, but only for losses() and step()
# shape = [{batch}, 8]

# [[accept]]                     # a known difference: still reported, no longer failing
# cause = "dropout"
# at = "classifier.*"
# reason = "We regularise more than the paper does."
"""


_EXAMPLE_KEYS = {
    "reference": {
        "path": '["../src"]              # source roots, for its imports',
        "python": '"old-env/bin/python"  # the author\'s own environment; default: this one',
        "checkpoint": '"model.ckpt"      # restored once the variables exist',
    },
    "port": {"path": '["../src"]', "inference": "true               # it is never trained"},
}


def texts(reference: Code, port: Code, inputs: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    names = ", ".join(spec["name"] for spec in inputs)
    call = f"model({names})"
    keras_call = f"model({names if len(inputs) == 1 else f'[{names}]'}, training=training)"
    keras_loss = f"keras.losses.MeanSquaredError()(y, {keras_call.replace('=training', '=True')})"
    for_torch = call, f"nn.functional.mse_loss({call}, y)", _PORT_TRAINING, "model, optimizer, scheduler", _PORT_STEP
    for_keras = keras_call, keras_loss, _REFERENCE_TRAINING, "model, optimizer", _REFERENCE_STEP
    is_torch = reference.settings.get("framework") == "torch"
    return {
        "reference.py": _python("The original.", reference, names, *(for_torch if is_torch else for_keras)),
        "port.py": _python("The port.", port, names, *for_torch),
        "port.toml": _SETTINGS.format(
            schema=f"./{schema.FILE}",
            reference=_side_table("reference", reference),
            port=_side_table("port", port),
            inputs="\n".join(map(_input_table, inputs)),
            batch=(inputs[0].get("shape") or [2])[0],
        ),
        schema.FILE: schema.schema_text(),
    }


def for_scripts(tables: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    sides = (_side_table(side, Code("", "", settings=table), ("path", "python")) for side, table in tables.items())
    return {"port.toml": "\n".join([f"#:schema ./{schema.FILE}\n", *sides]), schema.FILE: schema.schema_text()}


def identifier(name: str) -> str:
    """An input's name as a function's parameter."""
    return re.sub(r"\W|^(?=\d)", "_", name) + "_" * keyword.iskeyword(name)


def _python(title: str, code: Code, inputs: str, call: str, loss: str, training: str, trained: str, step: str) -> str:
    example_forward = (
        f"# def forward(model, training, {inputs}):\n"
        '#     """Only if calling the model on the inputs in order won\'t do."""\n'
        f"#     return {call}"
    )
    return _FILE.format(
        title=title,
        imports=code.imports,
        build=textwrap.indent(code.build, "    "),
        training=textwrap.indent(training, "    # "),
        forward=code.forward or example_forward,
        inputs=inputs,
        loss=loss,
        trained=trained,
        step=textwrap.indent(step.format(inputs), "#     "),
    )


def _side_table(side: str, code: Code, only: Sequence[str] = ()) -> str:
    lines = [f"{key} = {quoted(value)}" for key, value in code.settings.items()]
    shown = [key for key in _EXAMPLE_KEYS[side] if key not in code.settings and (key in only or not only)]
    lines += [f"# {key} = {_EXAMPLE_KEYS[side][key]}" for key in shown]
    return "\n".join([f"[{side}]", *lines, ""])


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


def quoted(text: str | list[str]) -> str:
    """As a value of TOML or of Python."""
    return json.dumps(text, ensure_ascii=False)
