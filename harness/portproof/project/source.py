"""Where one side comes from: a file of functions, a callable, a saved model or a live object."""

from __future__ import annotations

import ast
import functools
import inspect
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from portproof.errors import UserError
from portproof.project import framework
from portproof.project.framework import Framework
from portproof.project.functions import Functions
from portproof.project.spelling import locate
from portproof_shared.calling import NAMES, is_builder
from portproof_shared.roots import holding
from portproof_shared.surroundings import Surroundings

TORCH_SUFFIXES = (".pt", ".pth", ".safetensors", ".pt2", ".bin")
_CALLABLE = re.compile(r"(?P<owner>.+\.py|[\w.]+):(?P<attribute>[\w.]+)(?P<call>\(.*\))?", re.DOTALL)


@dataclass(frozen=True, eq=False)
class Source:
    """Exactly one of `file`, `module`, `saved` and `live` is set."""

    label: str  # what messages call it
    folder: Path  # its working directory, and first on its sys.path
    file: Path | None = None
    module: str | None = None
    attribute: str | None = None  # of the file or module: what gives the model, in place of its functions
    arguments: tuple[list[Any], dict[str, Any]] | None = None  # of that attribute
    saved: Path | None = None
    live: Any = field(default=None, repr=False)
    weights: Path | None = None  # loaded into a PyTorch model once it is built
    by_position: bool = False  # no inputs are named, so parameters are filled in order
    stated_framework: Framework | None = None
    trust_model_code: bool = False
    onnx: bool = False  # an .onnx file, or the nn.Module that it was imported as
    absent: set[str] = field(default_factory=set)  # what it has imported in vain in this process
    words: tuple[str, ...] = ()  # of a training script, as they would follow `python`
    roots: tuple[str, ...] = ()  # next on its sys.path; relative to the folder

    @classmethod
    def script(cls, words: Sequence[str], folder: Path, framework: Framework) -> Source:
        if words[0] == "-m":
            # A package under src/ need not be installed.
            found = [os.path.relpath(root, folder) for root in holding(words[1], str(folder))]
            roots = tuple(found) if len(found) == 1 and not found[0].startswith(".") else ()
            return cls(words[1], folder, module=words[1], stated_framework=framework, words=tuple(words), roots=roots)
        file = Path(os.path.abspath(locate(folder, words[0])))
        words = (os.path.relpath(file, folder) if file.is_relative_to(folder) else str(file), *words[1:])
        return cls(file.name, folder, file=file, stated_framework=framework, words=words)

    @classmethod
    def parse(cls, text: str, folder: Path) -> Source:
        """`module:callable`, `file.py:callable` (either with literal arguments), `file.py` or a saved model."""
        path = Path(os.path.abspath(folder / os.path.expanduser(text)))
        if (match := _CALLABLE.fullmatch(text)) and not path.exists():
            owner, attribute = match["owner"], match["attribute"]
            arguments = _literal_arguments(match["call"], text) if match["call"] else None
            if not owner.endswith(".py"):
                return cls(text, folder, module=owner, attribute=attribute, arguments=arguments)
            return cls(text, folder, file=cls.parse(owner, folder).file, attribute=attribute, arguments=arguments)
        if not path.exists() and not Path(f"{path}.index").exists():
            raise UserError(f"There is no {text}. Name a saved model, `module:callable` or `file.py:callable`.")
        return (
            cls(text, folder, file=path)
            if path.suffix == ".py"
            else cls(text, folder, saved=path, onnx=path.suffix.lower() == ".onnx")
        )

    @functools.cached_property
    def framework(self) -> Framework:
        """A guess that imports nothing; `framework` under [reference] overrules it."""
        if self.stated_framework is not None:
            return self.stated_framework
        if self.saved is not None:
            return "torch" if self.onnx or self.saved.suffix.lower() in TORCH_SUFFIXES else "tensorflow"
        if self.file is not None:
            return framework.of_file(self.file, [self.folder / root for root in self.roots]) or "tensorflow"
        if self.module is not None:
            return framework.of_module(f"{self.module}.{self.attribute}", self.folder) or "tensorflow"
        return framework.of_object(self.live) or self._framework_of_live_code()

    def _framework_of_live_code(self) -> Framework:
        if inspect.ismodule(self.live) or is_builder(self.live):
            return framework.of_object(self.load().call("build")) or "tensorflow"
        return "tensorflow"

    def description(self) -> dict[str, Any]:
        """This source as plain data, for the worker."""
        return {
            "label": self.label,
            "file": self.file and str(self.file),
            "module": self.module,
            "attribute": self.attribute,
            "arguments": self.arguments,
            "saved": self.saved and str(self.saved),
            "by_position": self.by_position,
            "roots": list(self.roots),
            "words": list(self.words),
        }

    def surroundings(self) -> Surroundings:
        return Surroundings(str(self.folder), self.label, roots=self.roots)

    def load(self) -> Functions:
        """Import the side in this process. Each call imports it anew."""
        if self.words:
            raise UserError(f"{self.label} is a training script, and this needs a side that is written as functions.")
        functions = Functions(self.label, self.surroundings(), self.by_position)
        if self.saved is not None:
            from portproof.project.torch_files import load_model

            functions.table["build"] = functools.partial(load_model, self.saved, self.trust_model_code)
        elif self.live is not None:
            functions.table.update(self._live_functions())
        else:
            functions.load(self.description())
            self.absent.update(functions.absent)
        if self.weights is not None:
            from portproof.project.torch_files import loading_weights

            functions.table["build"] = loading_weights(functions.table["build"], self.weights)
        return functions

    def _live_functions(self) -> dict[str, Any]:
        if inspect.ismodule(self.live):
            return {name: getattr(self.live, name) for name in NAMES if callable(getattr(self.live, name, None))}
        if is_builder(self.live):
            return {"build": lambda: self.live()}
        if framework.of_object(self.live) == "torch":
            from portproof.project.torch_files import copy_of

            return {"build": lambda: copy_of(self.live)}
        return {"build": lambda: self.live}


def _literal_arguments(call: str, text: str) -> tuple[list[Any], dict[str, Any]]:
    try:
        node = ast.parse("f" + call, mode="eval").body
        if not isinstance(node, ast.Call):
            raise ValueError(call)
        args = [ast.literal_eval(argument) for argument in node.args]
        kwargs = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords}
        json.dumps([args, kwargs])
    except (SyntaxError, ValueError, TypeError) as error:
        raise UserError(f"{text}: the arguments must be numbers, strings, lists or None.") from error
    return args, kwargs
