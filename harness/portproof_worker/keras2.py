"""A reference that fails in Keras 3 is tried in Keras 2, which tf.keras was up to TensorFlow 2.15."""

import importlib
import importlib.util
import json
import os
import subprocess
import sys
import traceback
from typing import Any, Dict, List, Mapping

from portproof_shared.fingerprint import RESULT
from portproof_shared.ownership import owner
from portproof_worker.importing import wrap_imports

_SECOND_TRY = "PORTPROOF_KERAS_2"


def select() -> None:
    """On the second try, both tf.keras and keras are tf_keras. Call it before TensorFlow is imported."""
    if _SECOND_TRY in os.environ:
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
        wrap_imports(lambda name: _alias if name == "keras" else None)


def _alias(*_: Any) -> None:
    sys.modules["keras"] = importlib.import_module("tf_keras")


def remarks() -> List[str]:
    return ["The reference does not run in Keras 3, so it was run in Keras 2 (tf-keras)."] * (_SECOND_TRY in os.environ)


def retried(error: Exception, scratch: str, environment: Mapping[str, str]) -> Dict[str, Any]:
    """The job's result, given the error of its first try. A process can't change its Keras, so this takes another."""
    if not _is_from_keras_3(error.__cause__ or error):
        return {"error": str(error)}
    if importlib.util.find_spec("tf_keras") is None:
        return {"error": "{}\nIf it was written for Keras 2, install tf-keras: portproof then uses that.".format(error)}
    # The pipe on its standard input ends it with this process.
    second = subprocess.Popen(
        [sys.executable, os.path.join(os.path.dirname(__file__), "__main__.py"), *sys.argv[1:]],
        env=dict(environment, **{_SECOND_TRY: "1"}),
        stdin=subprocess.PIPE,
    )
    if second.wait():
        return {"error": str(error)}
    with open(os.path.join(scratch, RESULT), encoding="utf-8") as file:
        result = json.load(file)
    if result.get("error", str(error)) != str(error):
        return {"error": "{}\nIt was tried in Keras 2 as well: {}".format(error, result["error"])}
    return result


def _is_from_keras_3(error: BaseException) -> bool:
    version = getattr(sys.modules.get("keras"), "__version__", "2")
    if version.startswith("2") or _SECOND_TRY in os.environ or os.environ.get("TF_USE_LEGACY_KERAS") == "1":
        return False
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    return "keras" in str(error).lower() or any(
        "keras" in file.split(os.sep) for file in files if owner(file) != "user"
    )
