"""portproof from Python: in a test, or in a notebook."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from portproof.app.convert.target import Destination
from portproof.app.session import verify
from portproof.errors import UserError
from portproof.project.options import Options, chosen_checks
from portproof.project.project import Project
from portproof.report.assemble import failed
from portproof.report.report import Report


def compare(
    reference: Any,
    port: Any = None,
    inputs: Any = None,
    *,
    targets: Any = None,
    settings: Mapping[str, Any] | None = None,
    checks: str | Iterable[str] | None = None,
    seed: int = 0,
    strict: bool = False,
    partial: bool = False,
    cache: bool = True,
    trace: str | os.PathLike[str] | None = None,
    reference_python: str | os.PathLike[str] | None = None,
    device: str = "cpu",
    timeout: float = Options.timeout,
    trust_model_code: bool = False,
    unprotected: bool = False,
) -> Report:
    """Run the checks on a port's folder, or on a reference and a port, and return the report.

    >>> portproof.compare("my_port").verdict
    'pass'
    >>> portproof.compare(keras_model, torch_model, np.random.rand(2, 32, 32, 3))
    <Report 'Net': fail (padding)>

    A side is a model, a function that builds one, a module with the functions of a port's folder, or text as on
    the command line. `inputs` and `targets` are in the reference's layout: an array, a tensor or a shape, or a
    list or dict of them. `settings` holds any other tables of port.toml. Live models come back as they were.

    What keeps the checks from running gives a report with the verdict "error", not an exception.
    """
    if port is None and not isinstance(reference, str | os.PathLike):
        raise TypeError("compare() takes a port's folder, or a reference and a port")
    if port is None and not (inputs is None and targets is None and settings is None):
        raise TypeError("a folder's inputs and settings are in its port.toml")
    try:
        options = Options(
            checks=chosen_checks(checks),
            seed=seed,
            strict=strict,
            partial=partial,
            cache=cache,
            trace=None if trace is None else Path(trace),
            reference_python=None if reference_python is None else os.fspath(reference_python),
            device=str(device),
            timeout=timeout,
            trust_model_code=trust_model_code,
            unprotected=unprotected,
            pictures=True,  # a notebook shows the report as HTML
        )
        if port is None:
            project = Project.from_folder(reference)
        else:
            project = Project.from_objects(reference, port, inputs, targets, settings)
    except UserError as error:
        return failed(os.fspath(reference) if port is None else type(port).__name__, str(error))
    return verify(project, options)


def assert_parity(reference: Any, port: Any = None, inputs: Any = None, **options: Any) -> Report:
    """As `compare`, but raises AssertionError with the report's text unless the verdict is "pass".

    >>> def test_port():
    ...     portproof.assert_parity("my_port", checks="architecture,weights,forward")
    """
    __tracebackhide__ = True  # pytest then shows the user's line, not ours
    report = compare(reference, port, inputs, **options)
    if report.verdict != "pass":
        raise AssertionError(str(report).rstrip())
    return report


def export(
    reference: Any,
    output: str | os.PathLike[str],
    *,
    port: Any = None,
    inputs: Any = None,
    mapping: str | os.PathLike[str] | None = None,
    averaged: bool = False,
    optimizer: str | os.PathLike[str] | None = None,
    force: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Report:
    """Write the reference's weights as the port's state_dict, and prove the file on a fresh port.

    >>> assert portproof.export("my_port", "weights.safetensors")
    >>> assert portproof.export(keras_model, "weights.pt", port=torch_model, inputs=batch)

    The file is written only if the report passes, or with `force`. `mapping` names a file for the table of where
    each tensor comes from. `averaged` writes the moving averages, and `optimizer` names a file for the optimizer's
    state_dict. `options` are `seed`, `cache`, `trace`, `reference_python`, `timeout` and
    `trust_model_code`, as for `compare`.
    """
    from portproof.app.convert import export as exporting

    table, state = (None if each is None else Path(each) for each in (mapping, optimizer))
    target = Destination(Path(output), table, force, overwrite, averaged, state)
    for name, kind in (("trace", Path), ("reference_python", os.fspath)):
        if options.get(name) is not None:
            options[name] = kind(options[name])
    try:
        target.check()
        project = Project.from_folder(reference) if port is None else Project.from_objects(reference, port, inputs)
        return exporting.export(project, target, Options(**options))
    except UserError as error:
        return failed(target.weights.name, str(error))
