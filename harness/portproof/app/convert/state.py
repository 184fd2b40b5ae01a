"""The converted state_dict: making it, storing it, and proving the stored file on a fresh port."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import save_file

from portproof.app.convert.mapping_table import mapping_table
from portproof.app.convert.optimizer import optimizer_state
from portproof.atomic import replacing, write_text
from portproof.checks.comparison import Comparison
from portproof.checks.forward.weights import coverage
from portproof.checks.judging import MODES, WEIGHTS
from portproof.checks.real import in_port_layout, plain
from portproof.errors import UserError
from portproof.frontends.reference import tensors
from portproof.ledger.ledger import Obligation
from portproof.mapping.inputs import paired_paths
from portproof.observe.record.passes import run_pass
from portproof.project.torch_files import read_weights
from portproof.report.report import Report
from portproof.report.text import counted, error_text, some_of

if TYPE_CHECKING:
    from portproof.app.convert.target import Destination


def write_proved(comparison: Comparison, report: Report, target: Destination) -> Report:
    if not (report or target.force):
        refusal = "Nothing was written, since the port is not shown to agree. Mend it, accept the findings, or --force."
        return replace(report, remarks=(*report.remarks, refusal))
    comparison.options.progress("Writing the weights")
    _pair_what_only_losses_use(comparison)
    state = _state_dict(comparison)
    optimizer, resumes = optimizer_state(comparison) if target.optimizer else ({}, "")
    comparison.port.restore()
    with replacing(target.weights) as draft:
        _save(state, draft)
        proof = _proof(comparison, draft, report, must_agree=bool(report) and not target.force)
    if target.mapping is not None:
        shapes = {name: tuple(value.shape) for name, value in comparison.port.built.items()}
        write_text(target.mapping, mapping_table(comparison.mapping, shapes))
    remarks = [f"Wrote {counted(len(state), 'tensor')} to {target.weights}. {proof}"]
    if target.optimizer is not None:
        with replacing(target.optimizer) as draft:
            _save(optimizer, draft)
        remarks.append(f"Wrote the optimizer's state to {target.optimizer}. {resumes}")
    if not report:
        remarks.append("The port diverges from the reference, and the file was written only because it was forced.")
    if own := [name for name in comparison.port.built if not comparison.mapping.of_port(name)]:
        remarks.append(f"Not from the reference, which has no such weight: {some_of(own, 3)}.")
    return replace(report, remarks=(*report.remarks, *remarks), coverage=coverage(comparison).coverage)


def _pair_what_only_losses_use(comparison: Comparison) -> None:
    """Such as a frozen feature network. If that fails, the report lists its weights as not from the reference."""
    port = comparison.port
    is_needed = not all(map(comparison.mapping.of_port, port.built))
    if is_needed and "losses" in comparison.reference.passes and port.functions.has("losses"):
        with contextlib.suppress(UserError):
            comparison.passes.align("losses")
        port.restore()


def _state_dict(comparison: Comparison) -> dict[str, torch.Tensor]:
    """Under the port's own keys, with its counters and its tied weights' second names."""
    port = comparison.port
    port.load(comparison.weights("built"))
    state = port.model.state_dict().items()
    copies = {key: value.detach().cpu().contiguous().clone() for key, value in state if isinstance(value, torch.Tensor)}
    port.restore()
    return copies


def _save(state: dict[str, torch.Tensor], path: Path) -> None:
    try:
        if path.suffix.lower() == ".safetensors":
            path.touch()
            mode = path.stat().st_mode
            save_file(state, path)
            path.chmod(mode)  # safetensors makes its files private, whatever the umask
        else:
            torch.save(state, path)
    except Exception as error:  # both libraries have their own exceptions for a full disk
        raise UserError(f"Can't write {path.name}: {error}") from error


def _proof(comparison: Comparison, file: Path, report: Report, must_agree: bool) -> str:
    fresh = comparison.port.fresh()
    try:
        fresh.model.load_state_dict(read_weights(file), strict=True)
    except RuntimeError as refusal:
        raise UserError(f"Nothing was written, since a fresh port refuses the weights. {refusal}") from refusal
    loads = "A fresh port loads the file with strict=True"
    observed = comparison.reference.observed("eval", "built")
    assert observed is not None
    with comparison.shared_draws("eval", observed.draws):
        found = run_pass(fresh, "eval", comparison.port_batch(comparison.reference.batch("eval")))
    expected, owed = tensors(observed.outputs), Obligation("", "")
    # The file is held to what the same weights did in the port that was compared.
    built = [entry for entry in report.ledger if entry.subject.endswith(f"{MODES['eval']}, {WEIGHTS['built']}")]
    limit = max((entry.limit or 0.0 for entry in built), default=0.0)
    for theirs, path in paired_paths(found, expected, comparison.input_axes).items():
        ours = plain(found[path])
        owed.compare(ours.numpy(), in_port_layout(comparison, ours, expected[theirs]).numpy(), limit)
    if not built or owed.entry.error is None:
        if must_agree:
            raise UserError("Nothing was written, since the reference has no finite output to hold it to. Use --force.")
        return f"{loads}; its outputs could not be compared."
    if owed.agrees:
        return f"{loads}, and agrees with the reference within {error_text(owed.entry.error)}."
    differs = f"its outputs differ from the reference's by {error_text(owed.entry.error)}"
    if must_agree and not any(entry.status == "waived" for entry in built):
        raise UserError(f"Nothing was written. {loads}, but {differs}. Use --force to write it all the same.")
    return f"{loads}, but {differs}, as the findings explain."
