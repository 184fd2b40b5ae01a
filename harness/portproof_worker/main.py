"""The plan: what is recorded of a TensorFlow reference, and in what order.

The job is a plain dict; portproof.frontends.trace.job makes it, and documents its keys.
"""

import contextlib
import importlib
import traceback
from typing import Any, Dict, List, Tuple

from portproof_shared import stubs
from portproof_shared.calling import Functions
from portproof_shared.errors import UserError
from portproof_shared.tracefile import TraceWriter
from portproof_worker import keras2
from portproof_worker.scripts.record import open_script

# (module, section, the checks that need it). Each module has record(side, job, writer). If that raises,
# the section holds {"failure": message}, so that only those checks are incomplete.
OPTIONAL: Tuple[Tuple[str, str, Tuple[str, ...]], ...] = (
    ("preprocessing", "preprocessing", ("preprocessing",)),
    ("state", "state", ("state",)),
    ("training", "training", ("updates",)),
)


def record(functions: Functions, job: Dict[str, Any], writer: TraceWriter) -> None:
    """Write everything that the job's checks need."""
    with functions.surroundings.entered(), _device(job):
        side = open_script(functions, job, writer) if job["reference"]["words"] else _side(functions, job)[0]
        from portproof_worker import capture

        if job.get("export") == "averages":
            importlib.import_module("portproof_worker.saved_state").use_averages(side)
        capture.record(side, job, writer)
        writer.put("remarks", _remarks(side))
        for name, value in side.checkpoint.initial.items() if side.checkpoint else ():
            writer.add_array("initial/" + name, value)
        if job.get("export") == "optimizer":
            importlib.import_module("portproof_worker.saved_state").record_optimizer(side, writer)
        for module, section, checks in OPTIONAL:
            if set(checks).isdisjoint(job["checks"]):
                continue
            try:
                importlib.import_module("portproof_worker." + module).record(side, job, writer)
            except (OSError, MemoryError):
                raise
            except Exception as error:
                bug = "This is a bug in portproof; please report it.\n" + traceback.format_exc()
                writer.put(section, {"failure": str(error) if isinstance(error, UserError) else bug})


def summarise(functions: Functions, job: Dict[str, Any], writer: TraceWriter) -> None:
    """Write only the section that `portproof summary` and `portproof init` read."""
    from portproof_worker import summary

    with functions.surroundings.entered():
        content = summary.of_checkpoint(job)
        if content is None:
            side, loading = _side(functions, job)
            content = dict(summary.of_side(side), remarks=_remarks(side), loading=loading)
        writer.put("summary", content)


def freeze(functions: Functions, job: Dict[str, Any], writer: TraceWriter) -> None:
    """Write only what `portproof convert` reads."""
    with functions.surroundings.entered():
        side, _ = _side(functions, job)
        from portproof_worker import freezing

        freezing.record(side, writer)


def _device(job: Dict[str, Any]) -> Any:
    if not job.get("live"):
        return contextlib.ExitStack()  # TensorFlow is not to be imported before the user's file
    from portproof_worker.devices import on_the_cpu

    return on_the_cpu()


def _side(functions: Functions, job: Dict[str, Any]) -> Tuple[Any, Any]:
    """The reference, and how it was loaded if it is a saved model."""
    # The user's file goes first: it may choose Keras 2 or graph mode before TensorFlow is imported.
    loading = None
    if job["reference"]["words"]:
        raise UserError("The reference is a training script, and this needs one that is written as functions.")
    if job["reference"]["saved"]:
        from portproof_worker import saved

        loading = saved.supply(functions, job)
    elif not functions.has("build"):
        functions.load(job["reference"])
    from portproof_worker.opening import open_side

    side = open_side(functions, job)
    if loading and "uncompiled" in loading:
        side.no_losses = "The saved model's loss and optimizer could not be loaded: " + loading["uncompiled"]
    if loading and loading["by"] != "keras":
        side.takes_training = False  # the saved graph is that of inference
    return side, loading


def _remarks(side: Any) -> List[str]:
    restoring = side.checkpoint.remarks() if side.checkpoint else []
    return restoring + keras2.remarks() + stubs.remarks(side.functions.label, side.functions.absent)
