"""The worker process: takes a job from its scratch folder, and leaves a trace and a result there."""

import gc
import json
import logging
import os
import shutil
import signal
import sys
import threading
import traceback
import warnings
from typing import Any, Dict

from portproof_shared import blame
from portproof_shared.calling import Functions
from portproof_shared.errors import UserError
from portproof_shared.fingerprint import JOB, PRINTED, PROGRESS, RESULT, TRACE
from portproof_shared.surroundings import Surroundings
from portproof_worker import importing, keras2, reads


def serve(scratch: str) -> None:
    with open(os.path.join(scratch, JOB), encoding="utf-8") as file:
        job: Dict[str, Any] = dict(json.load(file), progress=os.path.join(scratch, PROGRESS))
    if sys.argv[2:]:  # a script in the sandbox, which ends it with our parent, and may show it other paths
        job["folder"], job["reference"]["words"] = os.getcwd(), sys.argv[2:]
    else:
        _end_with_parent(scratch)
    environment = dict(os.environ)
    try:
        _finish(scratch, _work(job, scratch))
    except UserError as error:
        result = keras2.retried(error, scratch, environment)
    except OSError as error:
        result = {"error": "Can't write the reference's trace in {}: {}.".format(scratch, error.strerror or error)}
    except MemoryError:
        result = {"error": "The reference ran out of memory. Reduce the batch or the input size."}
    except ImportError as error:
        advice = blame.remedy(str(error)) or "The reference's interpreter needs TensorFlow and NumPy."
        result = {"error": "{}: {}. {}".format(sys.executable, error, advice)}
    except Exception:
        result = {"bug": traceback.format_exc()}
    _finish(scratch, result)


def _finish(scratch: str, result: Dict[str, Any]) -> None:
    with open(os.path.join(scratch, RESULT), "w", encoding="utf-8") as file:
        json.dump(result, file)
    os._exit(0)  # TensorFlow's teardown takes a second, and the user's threads may never end


def _work(job: Dict[str, Any], scratch: str) -> Dict[str, Any]:
    warnings.simplefilter("ignore")
    logging.getLogger("tensorflow").disabled = True
    logging.getLogger("absl").disabled = True
    # Importing TensorFlow makes a million objects and no garbage.
    gc.set_threshold(100000, 20, 100)
    importing.defer_seldom_used()
    log = reads.watch(scratch)
    keras2.select()
    from portproof_shared.tracefile import TraceWriter
    from portproof_worker import main

    source = job["reference"]
    surroundings = Surroundings(job["folder"], source["label"], os.path.join(scratch, PRINTED), source["roots"])
    functions = Functions(source["label"], surroundings, source["by_position"])
    with open(os.path.join(scratch, TRACE), "wb") as stream:
        writer = TraceWriter(stream, job["folder"])
        plan = main.summarise if job.get("summary") else main.freeze if job.get("freeze") else main.record
        plan(functions, job, writer)
        manifest = log.manifest(job["files"])
        writer.put("made_from", dict(log.portable(job["folder"], job["files"]), settings=job["settings"]))
        writer.finish()
    return {"manifest": manifest, "settled": log.settled}


def _end_with_parent(scratch: str) -> None:
    """The parent holds our standard input open; however it ends, we and our children follow."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def wait() -> None:
        os.read(lifeline, 1)
        shutil.rmtree(scratch, ignore_errors=True)
        if hasattr(os, "killpg") and os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
