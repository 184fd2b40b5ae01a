"""The ONNX packages are an extra. This says so before any work starts."""

from __future__ import annotations

from importlib.util import find_spec

from portproof.errors import UserError

_IMPORT_HOP = ("onnx", "onnxruntime", "onnx2torch")
_EXPORT_HOP = ("tf2onnx", "tensorflow")


def require_onnx(from_tensorflow: bool) -> None:
    missing = [name for name in _IMPORT_HOP + _EXPORT_HOP * from_tensorflow if find_spec(name) is None]
    if missing:
        extras = "onnx,tensorflow" if "tensorflow" in missing else "onnx"
        raise UserError(f"This needs {', '.join(missing)}. Install with: pip install 'portproof[{extras}]'")
