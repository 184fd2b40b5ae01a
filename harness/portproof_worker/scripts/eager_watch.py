"""Watching a TensorFlow 2 script, operation by operation. Its tf.functions run eagerly, so that `fit`, a custom
train_step and a hand-written tape all look alike.

Only the first update of each loss is real. Later ones matter for their batches, their rates and what follows them, and
an eager backward pass and optimizer would take most of their time. So they get the first gradients again, and in place
of the optimizer's work a few weights take a random stride, which any average of the weights must follow.
"""

import collections
import contextlib
import functools
import re
import sys
import weakref
from typing import Any, Callable, Dict, Iterable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager.function import ConcreteFunction
from tensorflow.python.framework import op_callbacks, op_def_registry, random_seed
from tensorflow.python.ops import custom_gradient
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable
from tensorflow.python.util import tf_inspect

from portproof_shared.errors import UserError
from portproof_shared.operations import DRAWS, WRITES
from portproof_shared.scripts import flow
from portproof_shared.scripts.flow import Op, Value
from portproof_shared.scripts.frames import Frame, user_frames
from portproof_shared.scripts.script import Enough, mentioned
from portproof_shared.scripts.watch import Phase, Update, Watch, sum_of, witnesses
from portproof_worker import training_optimizers
from portproof_worker.naming import raw_variable
from portproof_worker.nodes import as_array
from portproof_worker.notes import replaced
from portproof_worker.origins import Origins
from portproof_worker.scripts import operations, optimizers
from portproof_worker.scripts.fit import keras_packages

_TAG = "_portproof_value"
_MOST_EFFECTS = 5000
_STRIDE = 1e-3


class LayerCall:
    """One call of an outermost Keras layer, with values in place of its tensors."""

    def __init__(self, layer: Any, arguments: Any) -> None:
        self.layer, self.arguments = layer, arguments
        self.frames = user_frames()
        self.returned: List[Optional[Tuple[int, int]]] = []  # each result's operation and index


# `run` takes the tensors that the operation reads. `taped`: a gradient could flow through it.
Recipe = NamedTuple(
    "Recipe",
    [("type", str), ("run", Any), ("frames", Tuple[Frame, ...]), ("layer", Any), ("call", Any), ("taped", bool)],
)
# What reached an optimizer, and the writes that the script made around it.
Step = NamedTuple("Step", [("pairs", List[Tuple[Value, Any]]), ("before", List[Op]), ("after", List[Op])])


class _Loading(Origins):
    def _see(self, kind: Any, inputs: Sequence[Any], *args: Any, **kwargs: Any) -> None:
        if not any(getattr(getattr(tensor, _TAG, None), "active", False) for tensor in inputs):
            super()._see(kind, inputs, *args, **kwargs)


class EagerWatch(Watch):
    def __init__(self, steps: Optional[int], progress: Callable[[int], None]) -> None:
        super().__init__(steps, progress)
        self.origins = _Loading()
        self.initial: Dict[int, Any] = {}  # by handle: what each variable held before training began
        self.variables: Any = weakref.WeakValueDictionary()
        self.gradients: Any = weakref.WeakKeyDictionary()  # the variable of each value that is a gradient
        self._leaves: Dict[int, Value] = {}
        self._latest_read: Dict[int, Any] = {}
        self._calls: Dict[int, int] = collections.Counter()
        self._computed: Dict[Any, List[Any]] = {}
        self._writes: List[Op] = []
        self._after: Optional[Tuple[int, List[Op]]] = None
        self._layers: List[Any] = []
        self._call: Optional[LayerCall] = None
        self._training: Optional[bool] = None
        self._paused = self._in_backward = False
        self._loading = contextlib.ExitStack()

    def install(self, stack: contextlib.ExitStack) -> None:
        def wrap(holder: Any, name: str, wrapper: Callable[..., Any]) -> None:
            original = getattr(holder, name)
            call = functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
            stack.enter_context(replaced(holder, name, call))

        stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)
        op_callbacks.add_op_callback(self._see)
        stack.callback(op_callbacks.remove_op_callback, self._see)
        if not self.order:
            stack.enter_context(self._loading).enter_context(self.origins.watching())
        wrap(BaseResourceVariable, "__init__", self._make_variable)
        wrap(pywrap_tfe, "TFE_Py_FastPathExecute", _with_reads_spelt_out)
        wrap(random_seed, "get_seed", _fresh_in_pipelines)
        wrap(tf.random.experimental, "stateless_shuffle", _reshuffled)
        wrap(tf.config.experimental, "enable_op_determinism", lambda _: None)
        wrap(tf.GradientTape, "gradient", self._gradient)
        wrap(custom_gradient, "_eager_mode_decorator", self._custom_gradient)
        wrap(ConcreteFunction, "_call_flat", self._concrete_function)
        for layer in {package.layers.Layer for package in keras_packages() if hasattr(package, "layers")}:
            wrap(layer, "__call__", self._call_layer)
        for optimizer in optimizers.classes():
            for name in {"scale_loss", "get_scaled_loss", "get_unscaled_gradients"}.intersection(vars(optimizer)):
                wrap(optimizer, name, self._rescale)

    @property
    def has_optimizer(self) -> bool:
        """Or a weight, since a Keras optimizer begins with a variable."""
        return bool(self.variables)

    def array(self, value: Value) -> np.ndarray:
        return as_array(value.content)

    def numbers(self, value: Value) -> Any:
        return value.content

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def value(self, tensor: Any) -> Value:
        variable = self.variables.get(tensor._id) if tensor.dtype == tf.resource else None
        if variable is not None:
            if tensor._id not in self._leaves:
                shape, dtype = operations.described(variable)
                self._leaves[tensor._id] = self.weight(shape, dtype, variable, variable.trainable and dtype == "float")  # type: ignore[arg-type]
            return self._leaves[tensor._id]
        known = getattr(tensor, _TAG, None)
        if known is not None and not self.is_stale(known):
            return known
        value = Value(*operations.described(tensor))
        value.carried = known is not None
        _tag(tensor, value)
        return value

    def tagged(self, tensor: Any, value: Value) -> Any:
        if not value.held:
            setattr(tensor, _TAG, value)
        return tensor

    def _make_variable(self, make: Callable[..., None], variable: Any, *args: Any, **kwargs: Any) -> None:
        make(variable, *args, **kwargs)
        if hasattr(variable._handle, "_numpy"):
            self.variables.setdefault(variable._handle._id, variable)

    def _see(self, kind: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> None:
        if graph is not None:
            return
        kind = kind.decode() if isinstance(kind, bytes) else kind
        if kind == "VarHandleOp" and self.order:
            self.initial[outputs[0]._id] = None
        elif kind == "AssignVariableOp" and self.initial.get(inputs[0]._id, 0) is None:
            self.initial[inputs[0]._id] = inputs[1]
        definition = None if self._paused or kind in operations.OF_SHAPE else op_def_registry.get(kind)
        if definition is None or not all(hasattr(tensor, "_numpy") for tensor in inputs):
            return
        settings = dict(zip(attrs[::2], attrs[1::2])) if attrs else {}
        if any(argument.type_list_attr for argument in definition.output_arg):
            return  # an iterator or a Python function: what it gives is data
        named = list(operations.arguments(definition, len(inputs), settings.get))
        reads = [self.value(tensor) for tensor in inputs]
        operands = [reads[at] for at in operations.operand_positions(named)]
        sort = operations.kind_of(kind, bool(operands) and operands[0].held)
        if kind == "SelectV2" and self._layers and reads[2].dtype == "int" and np.array_equal(inputs[2], outputs[0]):
            sort, operands = flow.VIEW, reads[2:]  # Keras wraps negative indices around before each lookup
        op = self._record(kind, sort, functools.partial(_run, kind, named, settings), reads, operands, outputs or ())
        if kind == "ReadVariableOp" and not self.order:
            self._latest_read[inputs[0]._id] = outputs[0]
        elif kind in WRITES and reads[0].held:
            self._note_write(op, inputs[0]._id)

    def _record(self, name: str, kind: str, run: Any, reads: List[Value], operands: List[Value], outputs: Any) -> Op:
        layer = self._layers[-1] if self._layers else None
        recipe = Recipe(name, run, user_frames(), layer, self._call, not pywrap_tfe.TFE_Py_TapeSetIsEmpty())
        op = Op(kind, reads, operands, recipe)
        op.training, op.in_backward = self._training if self._call else None, self._in_backward
        for tensor, value in zip(outputs, self.add(op, [operations.described(tensor) for tensor in outputs])):
            _tag(tensor, value)
        return op

    def _note_write(self, op: Op, handle: int) -> None:
        variable, written = op.reads
        if written.active and variable.shape and not variable.weights:
            self._writes = [*self._writes[-_MOST_EFFECTS:], op]
            if handle in self._latest_read:
                self.initial.setdefault(handle, self._latest_read[handle])
        elif self._after and variable.weights & self._after[0]:
            self._after[1].append(op)

    def _whole(self, name: str, kind: str, call: Callable[..., Any], arguments: Any, variables: Any = ()) -> Any:
        """Record a call as one operation, whatever it does inside."""
        if self._paused or not tf.executing_eagerly():
            return call(arguments)
        flat = tf.nest.flatten(arguments)
        positions = [at for at, item in enumerate(flat) if hasattr(item, "_numpy")]
        reads = [self.value(flat[at]) for at in positions] + [self.value(each.handle) for each in variables]
        with self.paused():
            result = call(arguments)

        def run(tensors: List[Any]) -> List[Any]:
            given = dict(zip(positions, tensors))
            return tf.nest.flatten(call(tf.nest.pack_sequence_as(arguments, [given.get(*x) for x in enumerate(flat)])))

        if all(hasattr(item, "_numpy") for item in tf.nest.flatten(result)):
            self._record(name, kind, run, reads, reads, tf.nest.flatten(result))
        return result

    def _custom_gradient(self, _: Any, function: Any, args: Any, kwargs: Any) -> Any:
        def call(given: Any) -> Any:
            return (
                _(function, *given) if tf.executing_eagerly() else tf.custom_gradient(function)(*given[0], **given[1])
            )

        return self._whole("custom_gradient", flow.OTHER, call, (args, kwargs))

    def _concrete_function(self, call: Any, function: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        def run(given: Any) -> Any:
            return call(function, given, *args, **kwargs)

        kind = flow.PRODUCT if function.variables else flow.OTHER
        return self._whole("function", kind, run, list(inputs), function.variables)

    def _rescale(self, scale: Callable[..., Any], optimizer: Any, tensors: Any) -> Any:
        """Loss scaling is undone before the update, so the replay does without it."""
        with self.paused():
            scaled = scale(optimizer, tensors)
        for before, after in zip(tf.nest.flatten(tensors), tf.nest.flatten(scaled)):
            if hasattr(before, _TAG):
                setattr(after, _TAG, getattr(before, _TAG))
        return scaled

    def _call_layer(self, call: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
        flat = tf.nest.flatten((args, kwargs))
        if self._paused or not any(hasattr(item, "_numpy") for item in flat):
            return call(layer, *args, **kwargs)
        if not self._layers:
            values = [self.value(item) if hasattr(item, "_numpy") else item for item in flat]
            self._call = LayerCall(layer, functools.partial(_packed, _skeleton((args, kwargs)), values))
            flags = [each for each in (*args[1:], kwargs.get("training")) if isinstance(each, bool)]
            self._training = any(flags)
        self._layers.append(layer)
        try:
            result = call(layer, *args, **kwargs)
        finally:
            self._layers.pop()
            made, self._call = self._call, self._call if self._layers else None
        if made and not self._layers:
            values = [getattr(item, _TAG, None) for item in tf.nest.flatten(result)]
            made.returned = [(each.op.serial, each.index) if each and each.op else None for each in values]
        return result

    def _gradient(self, gradient: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        variables = [raw_variable(each) for each in tf.nest.flatten(sources) if hasattr(each, "assign")]
        if self._paused or not tf.executing_eagerly() or not variables:
            self._in_backward = True  # a penalty on a gradient is part of the loss
            try:
                return gradient(tape, target, sources, *args, **kwargs)
            finally:
                self._in_backward = False
        self._after = None
        weights, frames = sum_of(self.value(variable.handle).weights for variable in variables), user_frames()
        with self.paused():
            if (weights, frames) not in self._computed:
                found = tf.nest.flatten(gradient(tape, target, sources, *args, **kwargs))
                self._computed[weights, frames] = [
                    each if each is None else tf.convert_to_tensor(each) for each in found
                ]
            dense = [each if each is None else each._copy_nograd() for each in self._computed[weights, frames]]
        for number, term in enumerate(tf.nest.flatten(target)):
            # A list of losses stands for their sum, and not for as many rounds of accumulation.
            self.gradient(self.value(term), weights, frames + frames[-1:] * number)
        for variable, tensor in zip(variables, dense):
            if tensor is not None:
                value = Value(*operations.described(tensor))
                value.held = True
                self.gradients[value] = variable
                setattr(tensor, _TAG, value)
        return tf.nest.pack_sequence_as(sources, dense)

    def apply(self, optimizer: Any, pairs: optimizers.Pairs, step: Any, proceed: Callable[[], Any]) -> Any:
        if self._paused:
            return proceed()
        inner = optimizers.innermost(optimizer)
        given = [(self.value(tf.convert_to_tensor(gradient)), variable) for gradient, variable in pairs]
        weights = sum_of(self.value(raw_variable(variable).handle).weights for _, variable in pairs)
        update = Update(inner, weights, user_frames(), Step(given, self._writes, []))
        with self.paused():
            self._calls[id(inner)] += 1
            if not self.order:
                self._loading.close()
                for handle, variable in list(self.variables.items()):
                    self.initial.setdefault(handle, tf.convert_to_tensor(variable))
            if self._calls[id(inner)] % (getattr(inner, "gradient_accumulation_steps", None) or 1):
                return proceed()
            self._note_update(update)
            is_plain = not getattr(inner, "use_ema", False) and not getattr(inner, "gradient_accumulation_steps", None)
            if self._calls[id(inner)] == 1 or not is_plain:
                return proceed()
            for weight in _witnesses(variable for _, variable in pairs):
                weight.assign_add(_STRIDE * np.random.RandomState(len(self.order)).standard_normal(weight.shape))
            count = training_optimizers.counter(inner) if step is None else step
            return None if count is None else count.assign_add(1)

    def _note_update(self, update: Update) -> None:
        if self.has_enough():
            raise Enough
        is_first = self.phase_of(update) is None
        phase = self.update(update, [float(training_optimizers.current_rate(update.optimizer))])
        if self.phase_of(update) is None:
            raise UserError("The reference's optimizer is given gradients that no GradientTape computed.")
        if is_first and not training_optimizers.is_schedule(training_optimizers.rate_source(update.optimizer)):
            self.sets_rates_by_hand = mentioned(optimizers.SETS_A_RATE)
        self._after = (update.weights, update.detail.after) if is_first else None
        if len(self.order) > 2 * len(self.phases):
            self._writes = []
        if phase is not None:
            self._sample_followers(phase)

    def _sample_followers(self, phase: Phase) -> None:
        trained = sum_of(each.weights for each in self.phases)
        for witness in _witnesses(variable for update in phase.updates[:1] for _, variable in update.detail.pairs):
            weight = witness.numpy()
            for handle, variable in list(self.variables.items()):
                leaf = self._leaves.get(handle)
                if (
                    variable.shape == weight.shape
                    and variable.dtype.is_floating
                    and not (leaf and leaf.weights & trained)
                ):
                    self.follow(phase, handle, variable.numpy(), weight, (), leaf)


def _witnesses(variables: Iterable[Any]) -> List[Any]:
    raw = list(map(raw_variable, variables))
    return [raw[at] for at in witnesses({at: tuple(each.shape) for at, each in enumerate(raw)})]


def _tag(tensor: Any, value: Value) -> None:
    """An array shares the tensor's memory without holding the tensor, which holds the value."""
    if not value.held and not value.active:
        value.content = tensor._numpy() if value.dtype != "other" else tensor
    setattr(tensor, _TAG, value)


def _skeleton(structure: Any) -> Any:
    return tf.nest.map_structure(lambda _: None, structure)


def _packed(skeleton: Any, values: List[Any], tensor_of: Callable[[Value], Any]) -> Any:
    return tf.nest.pack_sequence_as(skeleton, [tensor_of(each) if isinstance(each, Value) else each for each in values])


def _fresh_in_pipelines(get_seed: Callable[..., Any], seed: Any) -> Any:
    """Once seeded, a tf.data map draws the same few numbers again in each epoch, which no port would copy."""
    return (None, None) if tf.inside_function() else get_seed(seed)


def _reshuffled(shuffle: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
    """Some versions of Keras trace the first epoch's seed into `fit`'s shuffle. It was asked for in every epoch."""
    return tf.random.shuffle(value) if tf.inside_function() else shuffle(value, *args, **kwargs)


def _with_reads_spelt_out(execute: Callable[..., Any], *args: Any) -> Any:
    """Given a variable, the fast path reads it where no callback sees."""
    return execute(*(tf.convert_to_tensor(each) if isinstance(each, BaseResourceVariable) else each for each in args))


def _run(kind: str, named: List[Tuple[str, Any]], settings: Dict[str, Any], tensors: List[Any]) -> List[Any]:
    function = getattr(tf.raw_ops, kind)
    known = _parameters(function)
    if kind in DRAWS:  # looked up where the checks put fixed samples in their place
        function = getattr(sys.modules[function.__module__], re.sub("(?<=.)([A-Z])", r"_\1", kind).lower())
    settings = {"axis" if name == "squeeze_dims" else name: item for name, item in settings.items()}
    given = {known[name]: item for name, item in settings.items() if name in known}
    given.update((parameter, tensors[at]) for parameter, (_, at) in zip(known.values(), named))
    return tf.nest.flatten(function(**given))


@functools.lru_cache(maxsize=None)
def _parameters(function: Any) -> Dict[str, str]:
    """In order, inputs first, by TensorFlow's names: Python's keywords get an underscore."""
    return {name.rstrip("_"): name for name in tf_inspect.getfullargspec(function).args}
