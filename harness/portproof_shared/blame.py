"""Wording an exception in the user's code: their file and line, and the remedy where one is known."""

import json
import os
import re
import textwrap
import traceback
from typing import List, Optional

from portproof_shared import roots
from portproof_shared.ownership import owner, short_name

_FRAMES = 4
_MESSAGE_LINES = 12

_OTHER_PYTHON = 'name an interpreter that has it, with `python = "..."` under [reference] or --reference-python'
_REMEDIES = (
    (
        r"No module named '(tensorflow\.)?keras\.(engine|utils\.\w+|layers\.\w+|legacy_tf_layers|backend\.\w+)",
        "This code reaches into an old Keras 2. Install the author's version, and " + _OTHER_PYTHON + ".",
    ),
    (
        r"No module named 'tensorflow\.(contrib|examples)|not compatible with eager execution|"
        r"module 'tensorflow[\w.]*' has no attribute '(contrib|placeholder\w*|Session|InteractiveSession|layers|app|"
        r"flags|logging|gfile|get_variable|variable_scope|AUTO_REUSE|GraphKeys|get_collection|get_default_graph|"
        r"reset_default_graph|set_random_seed|ConfigProto|\w*_variables\w*|\w+Optimizer|Saver|rnn_cell|dynamic_rnn|"
        r"(random|truncated)_\w+|resize_\w+|to_(float|int32|int64)|log|rsqrt|div|assign\w*|py_func|read_file)'",
        "This code needs TensorFlow 1. Build such an environment (`make tf1` in portproof's checkout) and "
        + _OTHER_PYTHON
        + ".",
    ),
    (
        r"must be Tensor, not .*EagerTensor|invalid combination of arguments - got \(.*EagerTensor",
        'If the reference is a PyTorch model, say so with `framework = "torch"` under [reference] in port.toml.',
    ),
    (
        r"is incompatible with the layer|Invalid input shape for input|input depth must be evenly divisible",
        "Shapes in port.toml and --input are in the reference's layout, batch axis included: usually channels last.",
    ),
    (
        r"only supports? NHWC",
        "TensorFlow's own CPU kernels take only channels last. Set TF_ENABLE_ONEDNN_OPTS=1, whose kernels take either.",
    ),
    (
        r"No module named '(tensorflow|keras|tf_keras)'",
        "Install it here, or " + _OTHER_PYTHON + ", or compare against a stored trace with --trace FILE.",
    ),
)


def remedy(message: str) -> Optional[str]:
    return next((advice for pattern, advice in _REMEDIES if re.search(pattern, message)), None)


def describe(error: BaseException, what: str, folder: str, printed: str = "", side: str = "") -> str:
    """`what` names the thing that was running, such as "build() in port.py"; `side` is its side's label, if any."""
    frames = [
        (frame.filename, frame.lineno, frame.line)
        for frame in traceback.extract_tb(error.__traceback__)
        if owner(frame.filename) == "user" and "__autograph_generated" not in frame.filename
    ]
    text = str(error)
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno, (error.text or "").strip()))
        text = error.msg
    if isinstance(error, SystemExit):
        headline = "{} called sys.exit({}).".format(what, "" if error.code is None else repr(error.code))
    else:
        headline = "{} raised {}: {}".format(what, type(error).__name__, _shorten(text)).rstrip(": ")
    lines: List[str] = [headline]
    for index, (file, line, source) in enumerate(frames[::-1][:_FRAMES]):
        lines.append("  {} {}:{}".format("from" if index else "-->", short_name(file, folder), line))
        if source:
            lines.append("      " + source)
    advice = remedy(text) or (side and _source_root(text, folder, side))
    if advice:
        lines.append(advice)
    if printed:
        lines.append("It printed:\n" + textwrap.indent(printed, "  | "))
    return "\n".join(lines)


def _source_root(message: str, folder: str, side: str) -> str:
    missing = re.search(r"No module named '(\w+)'", message)
    if not missing:
        return ""
    table = "[{}]".format(side[:-3]) if side in ("reference.py", "port.py") else "[reference] or [port]"
    found = [os.path.relpath(root, folder).replace(os.sep, "/") for root in roots.holding(missing.group(1), folder)]
    lines = ["`path = {}`".format(json.dumps([root], ensure_ascii=False)) for root in found[:3] or ["its/parent"]]
    lead = "{} lies nearby." if found else "Install {}, or name the folder that holds it."
    return "{} Add {} under {} in port.toml.".format(lead.format(missing.group(1)), " or ".join(lines), table)


def _shorten(text: str) -> str:
    # Keras makes parts of its messages bold.
    lines = [line for line in re.sub(r"\x1b\[[01]m", "", text).splitlines() if line.strip()]
    if len(lines) > _MESSAGE_LINES:
        half = _MESSAGE_LINES // 2
        lines = [*lines[:half], "  ...", *lines[-half:]]
    return "\n".join(lines)
