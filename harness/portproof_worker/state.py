"""The trace's section on how the reference behaves over several calls, with its probe weights."""

from typing import Any, Dict, List, Mapping, Sequence

import numpy as np

from portproof_shared.behaviour import Arrays, Behaviour, observe
from portproof_shared.operations import DRAWS
from portproof_shared.tracefile import TraceWriter


def record(side: Any, job: Mapping[str, Any], writer: TraceWriter) -> None:
    def calls(batches: Sequence[Arrays]) -> List[Dict[str, np.ndarray]]:
        outputs = []
        with side.preserved():
            for batch in batches:
                outputs.append(side.run("eval", batch))
                side.reset()
        return outputs

    with side.preserved():
        side.set_weights(side.probe_weights())
        behaviour = observe(calls, side.batch())
    if behaviour.history and _keeps_only_seeds(side):
        behaviour = Behaviour([], None, behaviour.takes_one)
    for index, outputs in enumerate(behaviour.history):
        for path, array in outputs.items():
            writer.add_array("state/{}/{}".format(index, path), array)
    paths = [list(outputs) for outputs in behaviour.history]
    writer.put("state", {"history": paths, "mixes": behaviour.mixes, "takes_one": behaviour.takes_one})


def _keeps_only_seeds(side: Any) -> bool:
    """A generator's state is a variable too. It is put back between trials, so the samples seem to be remembered."""
    exported = side.traced("eval", side.batch()).exported
    is_random = any(node.op in DRAWS for node in exported.nodes())
    return is_random and bool(exported.written) and all(side.read(name).dtype.kind in "iu" for name in exported.written)
