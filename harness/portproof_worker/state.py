"""The trace's section on how the reference behaves over several calls, with its probe weights."""

from typing import Any, Dict, List, Mapping, Sequence

import numpy as np

from portproof_shared.behaviour import Arrays, observe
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
    for index, outputs in enumerate(behaviour.history):
        for path, array in outputs.items():
            writer.add_array("state/{}/{}".format(index, path), array)
    paths = [list(outputs) for outputs in behaviour.history]
    writer.put("state", {"history": paths, "mixes": behaviour.mixes, "takes_one": behaviour.takes_one})
