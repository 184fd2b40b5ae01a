"""The reference, built and ready to be called as the contract says. Eager and graph mode differ below this."""

import abc
import collections
import inspect
from typing import Any, Callable, ContextManager, Dict, Iterable, List, Mapping, NamedTuple, Optional, Tuple

import numpy as np
import tensorflow as tf

from portproof_shared.batches import make_batch, padded
from portproof_shared.calling import Functions
from portproof_shared.errors import UserError
from portproof_shared.operations import DRAWS, KNOWN
from portproof_shared.probes import Recipe, probe_weights
from portproof_worker import compiled, taps
from portproof_worker.bundles import Bundle
from portproof_worker.checkpoints import Checkpoint
from portproof_worker.constants import ConstantWeights
from portproof_worker.export import Exported
from portproof_worker.notes import Notes
from portproof_worker.origins import is_plain
from portproof_worker.roles import weight_uses
from portproof_worker.versions import keras_package, tf1

WeightInfo = NamedTuple(
    "WeightInfo", [("name", str), ("layer", str), ("shape", Tuple[int, ...]), ("trainable", bool), ("loaded", bool)]
)
Batch = Mapping[str, np.ndarray]
# By group ("outputs", "texts", "gradients", "loudness", "taps"), then by name.
Fetches = Dict[str, Dict[str, Any]]


class Pass:
    """One use of the reference, traced for one set of shapes. Running it may write to variables."""

    def __init__(self, exported: Exported) -> None:
        self.exported = exported
        self.uses = weight_uses(exported)
        self.fetches: Fetches = {"outputs": {}, "texts": {}, "taps": {}}
        self.gradients = Bundle()  # by weight
        self.loudness = Bundle()  # by product of a kernel, the mean square
        self.gradient_failure: Optional[str] = None
        self.fetch: Any = None  # runs the graph on a batch, and gives arrays in the form of `fetches`

    def run(self, batch: Batch) -> Fetches:
        fetched: Fetches = self.fetch(batch)
        fetched["gradients"] = self.gradients.unpack(fetched["gradients"])
        fetched["loudness"] = self.loudness.unpack(fetched["loudness"])
        return fetched


class Side(abc.ABC):
    graph_mode = False

    def __init__(self, functions: Functions, job: Mapping[str, Any]) -> None:
        self.functions = functions
        self.job = job
        self.framework = ""
        self.checkpoint = Checkpoint(job["checkpoint"]) if job.get("checkpoint") else None
        self.input_specs = list(job["inputs"])
        self.target_specs = list(job["targets"])
        self.takes_training = True
        self.losses_source = "function" if functions.has("losses") else None
        self.no_losses = ""  # why not, if there is more to say than that it defines none
        self.weights: Dict[str, WeightInfo] = collections.OrderedDict()
        self.recipes: Dict[str, Recipe] = {}
        self.constants = ConstantWeights()
        self.notes = Notes()
        self._trying = False
        self._texts: Dict[str, Any] = {}  # of the last forward call; only fetched, since the twin has no strings
        self._passes: Dict[Any, Pass] = {}

    def batch(self, index: int = 0) -> Dict[str, np.ndarray]:
        return make_batch(padded(self.input_specs + self.target_specs), self.job["seed"], index)

    def traced(self, kind: str, batch: Batch) -> Pass:
        """`kind` is "eval", "train" or "losses". Weights that this pass is the first to use join `weights`."""
        key = (kind, tuple((name, batch[name].shape) for name in sorted(batch)))
        if key not in self._passes:
            self._passes[key] = self._trace(kind, batch)
        return self._passes[key]

    def traced_if_possible(self, kind: str, batch: Batch) -> Optional[Pass]:
        """None where the model refuses these shapes, or would need other weights for them."""
        self._trying = True
        try:
            return self.traced(kind, batch)
        except UserError:
            return None
        finally:
            self._trying = False

    @abc.abstractmethod
    def run(self, kind: str, batch: Batch) -> Dict[str, np.ndarray]:
        """The outputs by path, or the losses by term. What the call writes stays written.

        Raises UserError if the reference doesn't take these shapes with the weights that it has.
        """

    def get_weights(self, names: Optional[Iterable[str]] = None) -> Dict[str, np.ndarray]:
        names = list(self.weights if names is None else names)
        held = self.constants.values
        return collections.OrderedDict((name, held[name] if name in held else self.read(name)) for name in names)

    def set_weights(self, values: Mapping[str, np.ndarray]) -> None:
        for name in values:
            if name not in self.constants.values:
                self._write(name, values[name])

    def weight_count(self) -> int:
        return sum(int(np.prod(info.shape, dtype=np.int64)) for info in self.weights.values())

    def probe_weights(self, which: str = "probe") -> Mapping[str, np.ndarray]:
        """The weights whose probe value is not their built one, each made when it is looked up."""
        shapes = {name: info.shape for name, info in self.weights.items()}
        return probe_weights(self.recipes, shapes, self.job["seed"], which)

    @abc.abstractmethod
    def read(self, name: str) -> np.ndarray:
        """The value of any variable that a pass reads, weight or not."""

    @abc.abstractmethod
    def preserved(self, only: Optional[Iterable[str]] = None) -> ContextManager[None]:
        """Afterwards all variables, seeds and state, or those named, are as they were."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Call the user's reset(), if there is one."""

    @abc.abstractmethod
    def layer_of(self, node: Any) -> str:
        """What people call the layer that made an operation."""

    def layer_kind(self, node: Any) -> Optional[str]:
        """The class of the layer that made an operation, where there are layers."""
        return None

    @abc.abstractmethod
    def _write(self, name: str, value: np.ndarray) -> None: ...

    @abc.abstractmethod
    def _trace(self, kind: str, batch: Batch) -> Pass: ...

    def forward_of(self, model: Any, tensors: Mapping[str, Any], training: bool) -> Dict[str, Any]:
        """The tensors of one forward call, by path."""
        found = list(_leaves(self._call_forward(model, tensors, training), ""))
        self._texts = {path: tensor for path, tensor in found if tensor.dtype == tf.string}
        outputs = collections.OrderedDict(item for item in found if item[0] not in self._texts)
        if not outputs:
            raise UserError("The reference's forward call returned no tensor. Return its outputs from forward().")
        return outputs

    def losses_of(self, model: Any, tensors: Mapping[str, Any]) -> Dict[str, Any]:
        """The scalar terms of one call of the losses, "total" among them."""
        self._texts = {}
        if self.losses_source == "function":
            terms = self.functions.call("losses", {"model": model, "training": True}, self._ordered(tensors))
        elif compiled.own_train_step(model):
            with self.functions.running("train_step() in " + self.functions.label):
                inputs, targets = _chosen(tensors, self.input_specs), _chosen(tensors, self.target_specs)
                terms = compiled.train_step_terms(model, inputs, targets)
        else:
            outputs = self._call_forward(model, tensors, True)
            targets = _chosen(tensors, self.target_specs)
            with self.functions.running("The compiled loss of " + self.functions.label):
                terms = compiled.loss_terms(model, _chosen(tensors, self.input_specs), outputs, targets)
        return _checked_terms(terms, self.functions.label)

    def _ordered(self, tensors: Mapping[str, Any]) -> Dict[str, Any]:
        return _chosen(tensors, self.input_specs + self.target_specs)

    def _call_forward(self, model: Any, tensors: Mapping[str, Any], training: bool) -> Any:
        inputs = _chosen(tensors, self.input_specs)
        if self.functions.has("forward"):
            named = [spec for spec in self.target_specs if self.functions.takes("forward", spec["name"])]
            inputs.update(_chosen(tensors, named))
            return self.functions.call("forward", {"model": model, "training": training}, inputs)
        if not callable(model):
            raise UserError(
                "build() in {} returned a {}, which can't be called. Add `def forward(model, training, ...)` to say "
                "how to run it.".format(self.functions.label, type(model).__name__)
            )
        with self.functions.running("Calling the model of " + self.functions.label):
            if keras_package(model):
                return compiled.call(model, inputs, training)
            return model(*inputs.values(), **({"training": training} if takes_training(model) else {}))

    def _adopt_compiled_loss(self, model: Any) -> None:
        if self.losses_source or not compiled.is_compiled(model):
            return
        if not compiled.has_one_total(model):
            self.no_losses = "The model's train_step takes several gradients. Define losses() to compare their terms."
        elif compiled.has_loss(model) and not self.target_specs:
            self.no_losses = "The compiled model's loss needs its targets: add [targets.y] to port.toml."
        elif compiled.has_loss(model) or compiled.adds_losses(model):
            self.losses_source = "compiled"

    def _require_inputs(self) -> None:
        if not self.input_specs:
            raise UserError(
                "The reference doesn't declare its inputs. State them in port.toml, such as\n"
                "  [inputs.x]\n  shape = [2, 32, 32, 3]\nor on the command line, as --input x=2,32,32,3."
            )

    def _add_weights(self, candidates: List[WeightInfo], overwritten: Callable[[str], bool]) -> None:
        """`loaded` is so far true of any value that no initialiser drew; zeros and ones must now prove it."""
        new = [info for info in candidates if info.name not in self.weights]
        self.weights.update((info.name, info) for info in new)
        plain = {info.name for info in new if info.loaded and is_plain(self.get_weights([info.name])[info.name])}
        sure = [info for info in new if info.loaded and info.name not in plain]
        layers, restored = {info.layer for info in sure}, any(overwritten(info.name) for info in sure)
        drawn = {info.layer for info in new if not info.loaded}
        for info in new:
            if info.name not in plain or info.layer in layers:
                continue
            if info.layer in drawn or not (restored and overwritten(info.name)):
                self.weights[info.name] = info._replace(loaded=False)

    def _plan(self, graph: Any, exported: Exported, outputs: Dict[str, Any], trainable: Dict[str, Any]) -> Pass:
        """Add to the graph all that is to be fetched beside the outputs."""
        for name, layer, value in self.constants.promote(exported):
            self.weights[name] = WeightInfo(name, layer, value.shape, False, True)
        traced = Pass(exported)
        traced.fetches.update(outputs=outputs, texts=self._texts)
        for node in exported.body.nodes:
            untapped = (node.op in DRAWS or node.op not in KNOWN) and "tap" not in node.note
            operation = _fetchable(graph, node) if untapped else None
            if operation is not None and taps.is_wanted(operation):
                tap = taps.add(operation)
                node.note.update(tap.note)
                traced.fetches["taps"][node.name] = tap.done
        products = {use.node for uses in traced.uses.values() for use in uses if use.is_kernel}
        for node in sorted(products, key=lambda node: node.name):
            operation = _fetchable(graph, node)
            result = None if operation is None else operation.outputs[0]
            if result is not None and result.dtype in (tf.float32, tf.float64):
                traced.loudness.add(node.name, tf.reduce_mean(tf.square(result)))
        if trainable and {"gradients", "updates"} & set(self.job["checks"]):
            self._add_gradients(traced, outputs["total"], trainable)
        traced.fetches.update(loudness=traced.loudness.fetches(), gradients=traced.gradients.fetches())
        return traced

    def _add_gradients(self, traced: Pass, total: Any, trainable: Dict[str, Any]) -> None:
        try:
            with self.functions.running("The gradient of the reference's losses"):
                gradients = tf1.gradients(total, list(trainable.values()))
        except UserError as error:
            traced.gradient_failure = str(error)
            return
        for name, gradient in zip(trainable, gradients):
            if gradient is not None:
                traced.gradients.add(name, tf.convert_to_tensor(gradient), tuple(trainable[name].shape.as_list()))


def _fetchable(graph: Any, node: Any) -> Optional[Any]:
    operation = graph.get_operation_by_name(node.name) if node.top else None
    return operation if operation is not None and operation._get_control_flow_context() is None else None


def takes_training(model: Any) -> bool:
    try:
        return bool(keras_package(model)) or "training" in inspect.signature(model).parameters
    except (TypeError, ValueError):
        return False


def split_build(built: Any, label: str) -> Tuple[Any, Any, Any]:
    """The model, the optimizer and the scheduler."""
    if built is None:
        raise UserError("build() in {} returned None. Return the model, or (model, optimizer).".format(label))
    parts = built if type(built) is tuple and 1 <= len(built) <= 3 else (built,)
    return (*parts, None, None)[:3]  # type: ignore[return-value]


def _chosen(tensors: Mapping[str, Any], specs: List[Dict[str, Any]]) -> Dict[str, Any]:
    return collections.OrderedDict((spec["name"], tensors[spec["name"]]) for spec in specs if spec["name"] in tensors)


def _leaves(value: Any, path: str) -> Iterable[Tuple[str, Any]]:
    if isinstance(value, (collections.abc.Mapping, list, tuple)):
        for key, member in value.items() if hasattr(value, "items") else enumerate(value):
            yield from _leaves(member, "{}.{}".format(path, key) if path else str(key))
    elif hasattr(value, "dtype") and hasattr(value, "shape"):
        yield path, tf.convert_to_tensor(value)


def _checked_terms(terms: Any, label: str) -> Dict[str, Any]:
    if not isinstance(terms, collections.abc.Mapping):
        terms = {"total": terms}
    checked = collections.OrderedDict()
    for name, term in terms.items():
        if not isinstance(term, (int, float)) and not hasattr(term, "dtype"):
            raise UserError(
                "losses() in {} gave a {} for `{}`. Return a dict of scalar tensors.".format(
                    label, type(term).__name__, name
                )
            )
        tensor = tf.convert_to_tensor(float(term) if isinstance(term, int) else term)
        if tensor.shape.num_elements() not in (1, None):
            raise UserError(
                "The term `{}` of losses() in {} has shape {}; reduce it to a scalar, as with tf.reduce_mean.".format(
                    name, label, tuple(tensor.shape.as_list())
                )
            )
        checked[str(name)] = tf.reshape(tensor, []) if tensor.shape.ndims else tensor
    if not checked:
        raise UserError("losses() in {} returned no term. Return a dict of scalar tensors.".format(label))
    if "total" not in checked:
        values = list(checked.values())
        checked["total"] = sum((tf.cast(value, values[0].dtype) for value in values[1:]), values[0])
    return checked
