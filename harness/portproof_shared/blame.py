"""Wording an exception in the user's code: their file and line, and the remedy where one is known."""

import re
import textwrap
import traceback
from typing import List, Optional

from portproof_shared.ownership import owner, short_name

_FRAMES = 4
_MESSAGE_LINES = 12

_OTHER_PYTHON = 'name an interpreter that has it, with `python = "..."` under [reference] or --reference-python'
_REMEDIES = (
    (
        r"(`batch_normalization`|`\w+`|\w+) is not available with Keras 3|No module named '(tensorflow\.)?keras\."
        r"(engine|utils\.\w+|layers\.\w+|legacy_tf_layers|backend\.\w+)|only supported in Keras 2|"
        r"is not supported in Keras 3|module 'keras[\w.]*backend' has no attribute",
        "This code needs Keras 2. Install tf-keras and set os.environ['TF_USE_LEGACY_KERAS'] = '1' on the first lines "
        "of reference.py, or " + _OTHER_PYTHON + ".",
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


def describe(error: BaseException, what: str, folder: str, printed: str = "") -> str:
    """`what` names the thing that was running, such as "build() in port.py"."""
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
    advice = remedy(text)
    if advice:
        lines.append(advice)
    if printed:
        lines.append("It printed:\n" + textwrap.indent(printed, "  | "))
    return "\n".join(lines)


def _shorten(text: str) -> str:
    # Keras makes parts of its messages bold.
    lines = [line for line in re.sub(r"\x1b\[[01]m", "", text).splitlines() if line.strip()]
    if len(lines) > _MESSAGE_LINES:
        half = _MESSAGE_LINES // 2
        lines = [*lines[:half], "  ...", *lines[-half:]]
    return "\n".join(lines)
