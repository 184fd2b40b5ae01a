"""gradient, of a cross-entropy whose labels don't sum to one. TensorFlow's is then not the derivative of its loss."""

from __future__ import annotations

from collections.abc import Sequence

from portproof.diagnose import ways
from portproof.ir.node import Node
from portproof.mapping.diagnosis import Diagnosis
from portproof.source.edits import Define, Replace

_AS_TENSORFLOW = '''
def tf_cross_entropy(logits, labels):
    """Each sample's loss with TensorFlow's gradient, which is softmax minus labels whatever the labels sum to."""
    total = logits.logsumexp(-1)
    return (1 - labels.sum(-1)) * (total - total.detach()) - (labels * logits.log_softmax(-1)).sum(-1)
'''


def explain(ours: Sequence[Node], theirs: Sequence[Node]) -> Diagnosis | None:
    """Of the two sides' nodes between a layer and the loss."""
    marked = [node for node in theirs if node.op == "unnormalised_labels"]
    blamed = [node for node in ours if node.kind == "softmax" and not node.origin.in_model]
    if not marked or not blamed:
        return None
    at = ways.call_of(blamed[0]) if blamed[0].origin.call == "cross_entropy" else None
    calls = [f"tf_cross_entropy($0, $1){end}" for end in (".mean()", "", ".sum()")]
    return Diagnosis(
        "gradient",
        "The labels of a cross-entropy don't sum to one. The losses agree, but TensorFlow's gradient is another.",
        "If that is not meant, normalise the labels, or mask those samples, on both sides. To train as the reference "
        "does, add (1 - labels.sum(-1)) * (t - t.detach()) to each sample's loss, where t = logits.logsumexp(-1).",
        "passes back softmax * sum(labels) - labels",
        "passes back softmax - labels",
        tuple(blamed[:1]),
        tuple(marked[:1]),
        line="call",
        ways={code: [Define(at, _AS_TENSORFLOW), Replace(at, code)] for code in calls} if at else {},
    )
