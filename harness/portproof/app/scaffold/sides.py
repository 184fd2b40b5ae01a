"""A new port's files, for a reference and a port that exist already."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from portproof.app.scaffold import files
from portproof.app.scaffold.files import Code, quoted
from portproof.errors import UserError
from portproof.frontends.trace.job import relative
from portproof.frontends.trace.launch import start
from portproof.frontends.trace.process import interpreter
from portproof.project.options import Options
from portproof.project.project import Project
from portproof.project.source import Source


def files_for(
    folder: Path, reference: str | None, port: str | None, inputs: Sequence[str], options: Options
) -> dict[str, str]:
    project = Project.from_specs(reference or "none:none", port or "none:none", inputs)
    specs = project.input_specs()
    settings = {"python": relative(interpreter(project, options), folder)} if options.reference_python else {}
    code = files.EXAMPLE_REFERENCE
    if reference is not None and project.reference.framework == "torch":
        code, settings = _calling(project.reference, folder), {"framework": "torch"}
    elif reference is not None:
        options.progress("Reading the reference's inputs")
        summary = start(project, options, summary=True).result().section("summary")
        if not summary["inputs"]:
            raise UserError(f"{reference} holds weights but no model. Name the code that builds the model instead.")
        specs = summary["inputs"]
        saved = project.reference.saved
        code = _loading(saved, summary, folder, settings) if saved else _calling(project.reference, folder)
    if not specs:
        raise UserError("A PyTorch model doesn't declare its inputs. State them, as in --input x=2,3,32,32.")
    specs = [
        {**spec, "name": files.identifier(spec["name"]), "file": spec["file"] and relative(spec["file"], folder)}
        for spec in specs
    ]
    blank = files.EMPTY_PORT if reference else files.EXAMPLE_PORT
    return files.texts(code, _calling(project.port, folder) if port else blank, specs, settings)


def _calling(source: Source, folder: Path) -> Code:
    if source.attribute is None:
        raise UserError(f"{source.label}: name what builds the model, as file.py:callable or module:callable.")
    module = source.module or (source.file.stem if source.file else "")
    home = source.file.parent if source.file else source.folder
    if not all(part.isidentifier() for part in module.split(".")) or module in ("reference", "port"):
        raise UserError(f"{source.label} can't be imported by that name from reference.py or port.py. Rename the file.")
    imports = f"import {module}"
    top = module.partition(".")[0]
    if home != folder and ((home / top).is_dir() or (home / f"{top}.py").is_file()):
        imports = f"import sys\n\nsys.path.insert(0, {quoted(relative(home, folder))})\n\n{imports}"
    args, kwargs = source.arguments or ([], {})
    arguments = ", ".join([*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())])
    return Code(imports, f"return {module}.{source.attribute}({arguments})")


def _loading(path: Path, summary: dict[str, Any], folder: Path, settings: dict[str, str]) -> Code:
    """The code for each way in which portproof_worker.saved loads a model. A checkpoint is added to `settings`."""
    how = summary["loading"]
    path = path.parent if path.name == "saved_model.pb" else path
    file = quoted(relative(path, folder))
    if how["by"] == "keras":
        imports = "import keras" if how["package"] == "keras" else f"import {how['package']} as keras"
        arguments = "".join(f", {name}=False" for name, value in how["settings"].items() if not value)
        return Code(imports, f"return keras.models.load_model({file}{arguments})")
    names = [files.identifier(spec["name"]) for spec in summary["inputs"]]
    parameters = ", ".join(names)
    fed = ", ".join(f"{quoted(key)}: {name}" for key, name in zip(how["inputs"], names, strict=True))
    if how["by"] == "signature":
        result = f"model.signatures[{quoted(how['signature'])}](**{{{fed}}})"
        result += f"[{quoted(how['outputs'][0])}]" if len(how["outputs"]) == 1 else ""
        forward = f"def forward(model, {parameters}):\n    return {result}"
        return Code("import tensorflow as tf", f"return tf.saved_model.load({file})", forward)
    fed += "".join(f", {quoted(switch)}: tf.constant(False)" for switch in how.get("switches", ()))
    outputs = ", ".join(f"tf.get_default_graph().get_tensor_by_name({quoted(name)})" for name in how["outputs"])
    code = Code("import tensorflow.compat.v1 as tf\n\ntf.disable_eager_execution()", "")
    if how["by"] == "frozen":
        loading = [
            f'with open({file}, "rb") as file:',
            f'    tf.import_graph_def(tf.GraphDef.FromString(file.read()), {{{fed}}}, name="")',
        ]
    else:
        settings["checkpoint"] = relative(path, folder)
        loading = [f"tf.saved_model.loader.load(tf.get_default_session(), {how['tags']}, {file}, input_map={{{fed}}})"]
    body = "".join(f"    {line}\n" for line in [*loading, f"return {outputs}"])
    return replace(code, build=f"\ndef network({parameters}):\n{body}\nreturn network")
