"""The user's line behind an operation. A stock layer runs no line of theirs, so the one that made it is noted."""

import contextlib
import functools
import sys
import weakref
from types import FrameType
from typing import Any, Callable, Iterator, List, Optional
from unittest import mock

from portproof_shared.ownership import owner

_PACKAGES = ("keras", "tf_keras", "tensorflow.python.keras", "tensorflow_core.python.keras")
# By the method of a layer or a model that is running: where each was constructed, or compiled.
_NOTED: Any = {"__call__": weakref.WeakKeyDictionary(), "compute_loss": weakref.WeakKeyDictionary()}


def place_of(frame: FrameType) -> Optional[List[Any]]:
    """The file and line that answer for what one frame does, if any do."""
    code = frame.f_code
    if owner(code.co_filename) == "user" and "__autograph_generated" not in code.co_filename:
        return [code.co_filename, frame.f_lineno]
    with contextlib.suppress(TypeError):  # `self` is no layer
        return _NOTED[code.co_name].get(frame.f_locals.get("self")) if code.co_name in _NOTED else None
    return None


@contextlib.contextmanager
def noting_constructors() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        packages = [sys.modules[name] for name in _PACKAGES if hasattr(sys.modules.get(name), "layers")]
        for layer in {package.layers.Layer for package in packages if hasattr(package.layers, "Layer")}:
            # Keras reads the signature of __init__, so a method that it calls is wrapped instead.
            for name in (name for name in ("_initialize_tracker", "_init_set_name") if hasattr(layer, name)):
                stack.enter_context(mock.patch.object(layer, name, _noting(getattr(layer, name), _NOTED["__call__"])))
        for model in {package.Model for package in packages if hasattr(package, "Model")}:
            stack.enter_context(mock.patch.object(model, "compile", _noting(model.compile, _NOTED["compute_loss"])))
        yield


def _noting(method: Callable[..., Any], noted: Any) -> Callable[..., Any]:
    @functools.wraps(method)
    def noting(self: Any, *args: Any, **kwargs: Any) -> Any:
        frame: Optional[FrameType] = sys._getframe(1)
        while frame is not None and owner(frame.f_code.co_filename) != "user":
            frame = frame.f_back
        if frame is not None:
            with contextlib.suppress(TypeError):  # a layer that defines equality has no hash
                noted.setdefault(self, [frame.f_code.co_filename, frame.f_lineno])
        return method(self, *args, **kwargs)

    return noting
