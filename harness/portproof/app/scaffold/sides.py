"""A new port's files, for a reference and a port that exist already."""

from __future__ import annotations

import importlib.util
import os
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from portproof.app.scaffold import files
from portproof.app.scaffold.calls import Sources
from portproof.app.scaffold.files import Code, quoted
from portproof.errors import UserError
from portproof.frontends.trace.job import relative
from portproof.frontends.trace.launch import start
from portproof.frontends.trace.process import interpreter
from portproof.project.options import Options
from portproof.project.project import Project, script_table
from portproof.project.source import Source
from portproof_shared.ownership import owner
from portproof_shared.roots import holding


def sides_of(
    folder: Path, reference: str | None, port: str | None, inputs: Sequence[str], options: Options
) -> tuple[Code, Code, Sequence[Mapping[str, Any]]]:
    """The reference's code, the port's, and the inputs."""
    if reference is None and not inputs:
        return files.EXAMPLE_REFERENCE, files.EXAMPLE_PORT, files.EXAMPLE_INPUTS
    project = Project.from_specs(reference or "none:none", port or "none:none", inputs)
    code, specs = files.EXAMPLE_REFERENCE, project.input_specs()
    ours = _calling(project.port, folder) if port else files.EMPTY_PORT if reference else files.EXAMPLE_PORT
    if reference is not None:
        code, specs = _reference(project, folder, options)
    if options.reference_python:
        code = replace(code, settings={**code.settings, "python": relative(interpreter(project, options), folder)})
    if not specs:
        raise UserError(f"{reference} does not declare its inputs. State them, as in --input x=2,3,32,32.")
    return code, ours, [
        {**spec, "name": files.identifier(spec["name"]), "file": spec["file"] and relative(spec["file"], folder)}
        for spec in specs
    ]  # fmt: skip


def script_tables(folder: Path, reference: str, port: str, options: Options) -> dict[str, dict[str, Any]]:
    """The scripts will run in the folder, so their command lines are written as they would be typed there."""
    tables = {"reference": script_table(reference), "port": script_table(port)}
    for script in (table["script"] for table in tables.values() if "script" in table):
        if not (folder / script).is_file():
            raise UserError(f"There is no {script} in {folder}. Write each command as you would type it there.")
    if options.reference_python:
        tables["reference"]["python"] = relative(interpreter(Project.from_scripts(reference, port), options), folder)
    return tables


def _reference(project: Project, folder: Path, options: Options) -> tuple[Code, list[dict[str, Any]]]:
    """A TensorFlow reference is run as it will be written, which shows that it builds, and gives its inputs."""
    source = project.reference
    if source.saved is not None and source.framework != "torch":
        summary = _summary(project, options)
        return _loading(source.saved, summary, folder), summary["inputs"]
    code = _calling(source, folder)
    roots = tuple(os.path.normpath(folder / root) for root in code.settings.get("path", ())) or (str(folder),)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "reference.py")
        file.write_text(f"{code.imports}\ndef build():\n{textwrap.indent(code.build, '    ')}", encoding="utf-8")
        roots = tuple(filter(os.path.isdir, roots))
        written = Source(source.label, source.folder, file=file, by_position=source.by_position, roots=roots)
        if written.framework == "torch":
            return replace(code, settings={**code.settings, "framework": "torch"}), project.input_specs()
        if code.todo:
            return code, project.input_specs()
        return code, _summary(replace(project, reference=written), replace(options, cache=False))["inputs"]


def _summary(project: Project, options: Options) -> dict[str, Any]:
    options.progress("Reading the reference's inputs")
    summary = start(project, options, summary=True).result().section("summary")
    if not summary["inputs"]:
        raise UserError(f"{project.reference.label} holds weights but no model. Name the code that builds it instead.")
    return summary


def _calling(source: Source, folder: Path) -> Code:
    if source.attribute is None:
        raise UserError(f"{source.label}: name what builds the model, as file.py:callable or module:callable.")
    module, root = _importable(source)
    if not all(part.isidentifier() for part in module.split(".")) or module in ("reference", "port"):
        raise UserError(f"{source.label} can't be imported by that name from reference.py or port.py. Rename the file.")
    args, kwargs = source.arguments or ([], {})
    arguments = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    needed = Sources([root]).arguments(module, source.attribute) if root and source.arguments is None else []
    arguments += [f"{each.name}={each.code or '...'}" for each in needed]
    imports = "\n".join(f"import {name}" for name in sorted({module, *(each.module for each in needed if each.code)}))
    build, todo = f"return {module}.{source.attribute}({', '.join(arguments)})", ""
    if unknown := ", ".join(each.name for each in needed if not each.code):
        todo = f"Give {source.attribute} its {unknown} in build()"
        build = f"raise NotImplementedError({quoted(f'{todo}, and remove this line.')})\n{build}"
    settings = {"path": [relative(root, folder)]} if root and root != folder else {}
    return Code(imports, build, settings=settings, todo=todo)


def _importable(source: Source) -> tuple[str, Path | None]:
    """The module's full name and its source root, of which an installed one has none."""
    if source.file is not None:
        root = next(parent for parent in source.file.parents if not (parent / "__init__.py").exists())
        return ".".join(source.file.relative_to(root).with_suffix("").parts).removesuffix(".__init__"), root
    module = source.module or ""
    found = [Path(root) for root in holding(module, str(source.folder)) if Path(root).is_relative_to(source.folder)]
    spec = importlib.util.find_spec(module.partition(".")[0])
    if found != [source.folder] and spec is not None and owner(spec.origin or "") in ("library", "python"):
        return module, None
    if len(found) > 1:
        places = " and ".join(relative(root, source.folder) for root in found)
        raise UserError(f"{module} is in both {places}. Name its file, as file.py:{source.attribute}.")
    return module, found[0] if found else None


def _loading(path: Path, summary: dict[str, Any], folder: Path) -> Code:
    """The code for each way in which portproof_worker.saved loads a model."""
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
        code = replace(code, settings={"checkpoint": relative(path, folder)})
        loading = [f"tf.saved_model.loader.load(tf.get_default_session(), {how['tags']}, {file}, input_map={{{fed}}})"]
    body = "".join(f"    {line}\n" for line in [*loading, f"return {outputs}"])
    return replace(code, build=f"\ndef network({parameters}):\n{body}\nreturn network")
