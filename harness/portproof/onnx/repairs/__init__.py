"""Operations on which onnx2torch raises, or is wrong with only a warning. These take the place of its converters."""

from portproof.onnx.repairs import elementwise, movement, recurrent, resize, windows
from portproof.onnx.repairs.registry import REPAIRS, NodeCall

__all__ = ["REPAIRS", "NodeCall", "elementwise", "movement", "recurrent", "resize", "windows"]
