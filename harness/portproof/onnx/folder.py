"""The files of a draft."""

from __future__ import annotations

import json
import os
import shutil
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from safetensors.torch import save

from portproof.errors import UserError
from portproof.onnx.listing import Listing, identifier
from portproof.project.project import ONNX_REFERENCE

FOR_INFERENCE = (
    "This draft is for inference only. ONNX holds the evaluation pass with its weights frozen: batch norms are folded "
    "into their neighbours, dropout is gone, and fixed constants look like weights. Training it is not training the "
    "original."
)

_PORT = '''"""A first draft of the port, made through ONNX by `portproof convert`.

{notice}

It takes its inputs in the reference's layout. Edit it freely: `portproof compare` on this folder holds it
to {reference}, which was checked against the original.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn


{model}

def build():
    model = Model()
    model.load_state_dict(load_file(Path(__file__).with_name("weights.safetensors")))
    return model.eval()
'''


def write_draft(folder: Path, model: onnx.ModelProto, listing: Listing, specs: Sequence[Mapping[str, Any]]) -> None:
    folder.mkdir()
    notice = textwrap.fill(FOR_INFERENCE, 105)
    source = _PORT.format(notice=notice, reference=ONNX_REFERENCE, model=listing.source("Model"))
    (folder / "port.py").write_text(source, encoding="utf-8")
    (folder / "weights.safetensors").write_bytes(save(listing.weights()))
    onnx.save(model, folder / ONNX_REFERENCE)
    tables = [textwrap.indent(notice, "# "), *("\n".join(_input_table(spec, folder)) for spec in specs)]
    (folder / "port.toml").write_text("\n\n".join(tables) + "\n", encoding="utf-8")


def refuse_others(folder: Path, names: Iterable[str] = ()) -> None:
    """A draft goes into an empty folder or over an earlier draft. Of `names`, it replaces only that draft's own."""
    if not folder.is_dir() or not any(folder.iterdir()):
        return
    files = (folder / "port.py", folder / "port.toml")
    earlier = "".join(file.read_text("utf-8", "replace") for file in files if file.is_file())
    if FOR_INFERENCE.partition(".")[0] not in earlier or not (folder / ONNX_REFERENCE).is_file():
        raise UserError(
            f"{folder} is not an earlier draft, and --overwrite replaces nothing else. Choose another name."
        )
    for name in set(names) - {"port.py", "port.toml", ONNX_REFERENCE, "weights.safetensors"}:
        if os.path.lexists(folder / name) and f'"{name}"' not in earlier:
            raise UserError(f"{folder / name} is no part of the earlier draft. Move it, or choose another folder.")


def _input_table(spec: Mapping[str, Any], folder: Path) -> Iterator[str]:
    name = spec["name"]
    yield f"[inputs.{name if name.isascii() and name.isidentifier() else json.dumps(name)}]"
    yield "fixed = true"  # paddings and reshapes were worked out for this size
    if spec.get("file"):
        file = f"{identifier(name, (path.stem for path in folder.iterdir()))}.npy"
        shutil.copyfile(spec["file"], folder / file)
        yield f'file = "{file}"'
        return
    yield from (f"{key} = {json.dumps(spec[key])}" for key in ("shape", "dtype", "range") if spec.get(key) is not None)
    yield f"port_axes = {list(range(len(spec['shape'])))}"
