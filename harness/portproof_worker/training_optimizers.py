"""One face for the optimizers of Keras 3, Keras 2 (new and legacy) and tf.train."""

import contextlib
import copy
import functools
import inspect
import sys
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Sequence, Tuple

import numpy as np
import tensorflow as tf

from portproof_shared.reachable import codes_in
from portproof_shared.training_probes import Description, Update, respond, stub
from portproof_worker.notes import replaced
from portproof_worker.versions import is_frameworks, tf1

Pairs = List[Tuple[Any, Any]]  # (gradient, variable)

# (the end of a module's name, its base class of optimizers)
_BASES = (
    ("optimizers.optimizer", "_BaseOptimizer"),
    ("optimizer_experimental.optimizer", "_BaseOptimizer"),
    ("optimizer_v2", "OptimizerV2"),
    ("python.training.optimizer", "Optimizer"),
)
_RATE_NAMES = ("_lr", "_learning_rate", "learning_rate", "lr", "_rate", "rate", "step_size")
# Seen on the real weights, so the stub does without them.
_NOT_THE_RULE = (
    "clipnorm", "clipvalue", "global_clipnorm", "gradient_accumulation_steps", "loss_scale_factor", "use_ema", "decay",
)  # fmt: skip
Handle = Callable[[Any, Pairs, Any, Callable[[], Any]], Any]


@contextlib.contextmanager
def intercepted(handle: Handle) -> Iterator[None]:
    """Every update becomes `handle(optimizer, pairs, global_step, proceed)`; `proceed()` makes it.

    Keras 3 is met where it moves the weights, after unscaling, accumulating and clipping. The others are met in
    apply_gradients: their base class's, or that of a subclass that does the work itself.
    """

    def at_apply_gradients(original: Callable[..., Any]) -> Callable[..., Any]:
        def apply_gradients(optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
            pairs = list(grads_and_vars)
            global_step = kwargs.get("global_step", args[0] if args and is_tf_train(optimizer) else None)
            proceed = functools.partial(original, optimizer, pairs, *args, **kwargs)
            return handle(optimizer, pairs, global_step, proceed) if has_rate(optimizer) else proceed()

        return apply_gradients

    def at_update_step(original: Callable[..., Any]) -> Callable[..., Any]:
        def update_step(optimizer: Any, grads: Any, variables: Any, rate: Any) -> Any:
            def proceed() -> None:
                decay(optimizer, decaying.pop(id(optimizer), []))
                original(optimizer, grads, variables, rate)

            return handle(optimizer, list(zip(grads, variables)), None, proceed)

        return update_step

    decaying: Dict[int, Any] = {}
    with contextlib.ExitStack() as stack:
        for base in _classes((("backend.tensorflow.optimizer", "TFOptimizer"),)):
            # The decay comes just before the update, and is part of the rule.
            decay = base._apply_weight_decay
            stack.enter_context(replaced(base, "_apply_weight_decay", lambda self, on: decaying.update({id(self): on})))
            stack.enter_context(replaced(base, "_backend_update_step", at_update_step(base._backend_update_step)))
        bases = _classes(_BASES)
        for cls in bases + [each for base in bases for each in _subclasses(base) if _updates_by_itself(each)]:
            stack.enter_context(replaced(cls, "apply_gradients", at_apply_gradients(cls.apply_gradients)))
        yield


def _classes(wanted: Tuple[Tuple[str, str], ...]) -> List[Any]:
    endings = tuple(ending for ending, _ in wanted)
    modules = [(name, module) for name, module in list(sys.modules.items()) if name.endswith(endings)]
    found = [
        vars(module)[base]
        for name, module in modules
        for ending, base in wanted
        if name.endswith(ending) and base in vars(module) and is_frameworks(vars(module)[base])
    ]
    return list(dict.fromkeys(found))


def _subclasses(cls: type) -> List[Any]:
    children: List[type] = cls.__subclasses__()
    return [each for child in children for each in [child, *_subclasses(child)]]


def _updates_by_itself(cls: type) -> bool:
    code = getattr(vars(cls).get("apply_gradients"), "__code__", None)
    names = [name for inner in codes_in(code) for name in inner.co_names] if code and not is_frameworks(cls) else None
    return names is not None and not any("apply_gradients" in name for name in names)


@contextlib.contextmanager
def left_unbuilt(optimizer: Any) -> Iterator[None]:
    """A live model's optimizer forgets the slots that a first step gives it, so that it can yet take other weights."""
    tables = [vars(each) for each in (optimizer, vars(optimizer).get("_tracker")) if each is not None]
    tables += [each for table in tables for each in table.values() if isinstance(each, dict)]
    lists = [each for table in tables for each in table.values() if isinstance(each, (list, set))]
    saved: List[Tuple[Any, Any]] = [(each, dict(each)) for each in tables] + [(each, list(each)) for each in lists]
    try:
        yield
    finally:
        for held, then in saved:
            if len(held) != len(then) or held is vars(optimizer):
                held.clear()
                (held.extend if isinstance(held, list) else held.update)(then)


def is_keras_3(optimizer: Any) -> bool:
    return hasattr(optimizer, "_backend_update_step")


def innermost(optimizer: Any) -> Any:
    """The optimizer inside a loss scaler or another wrapper."""
    inner = [each for each in vars(optimizer).values() if hasattr(type(each), "apply_gradients")]
    return innermost(inner[0]) if len(inner) == 1 else optimizer


def is_tf_train(optimizer: Any) -> bool:
    return isinstance(optimizer, tf1.train.Optimizer)


def _is_legacy(optimizer: Any) -> bool:
    return hasattr(optimizer, "_hyper")


def clipped(optimizer: Any, pairs: Pairs) -> Pairs:
    """The gradients after the optimizer's own clipping, which Keras 3 has done already."""
    pairs = [pair for pair in pairs if pair[0] is not None]
    gradients, variables = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if hasattr(optimizer, "_transform_gradients"):
        return list(optimizer._transform_gradients(pairs))
    if hasattr(optimizer, "_clip_gradients") and not is_keras_3(optimizer):
        return list(zip(optimizer._clip_gradients(gradients), variables))
    return pairs


def counter(optimizer: Any) -> Any:
    """The variable in which a Keras optimizer counts its calls. None for one of tf.train."""
    if is_tf_train(optimizer):
        return None
    if _is_legacy(optimizer) or not hasattr(optimizer, "_iterations"):  # early Keras 3 has only the public one
        return optimizer.iterations
    return optimizer._iterations


def calls_per_update(optimizer: Any) -> int:
    return getattr(optimizer, "gradient_accumulation_steps", None) or 1


def _rate_attribute(optimizer: Any) -> str:
    return next((name for name in _RATE_NAMES if vars(optimizer).get(name) is not None), "")


def has_rate(optimizer: Any) -> bool:
    """Without one, a step can't be taken apart at this optimizer."""
    return _is_legacy(optimizer) or bool(_rate_attribute(optimizer))


def rate_source(optimizer: Any) -> Any:
    """A number, variable, tensor, schedule or function."""
    if _is_legacy(optimizer):
        optimizer._create_hypers()
        return optimizer._hyper["learning_rate"]
    return getattr(optimizer, _rate_attribute(optimizer))


def is_schedule(source: Any) -> bool:
    return any(base.__name__ == "LearningRateSchedule" for base in type(source).__mro__)


def current_rate(optimizer: Any) -> Any:
    source = rate_source(optimizer)
    if _is_legacy(optimizer):
        rate = optimizer._decayed_lr(tf.float32)
    elif is_schedule(source):
        rate = source(counter(optimizer))
    else:
        rate = source() if callable(source) else source
    return tf.cast(tf.convert_to_tensor(rate), tf.float32)


def numbers_in(thing: Any, depth: int = 0) -> List[float]:
    """The numbers that a schedule holds: the steps at which it turns are among them."""
    if isinstance(thing, (int, float, np.number)) or (tf.executing_eagerly() and isinstance(thing, tf.Tensor)):
        return [float(number) for number in np.ravel(thing)]
    if is_schedule(thing):
        code = getattr(thing.__call__, "__code__", None)
        thing = list(vars(thing).values()) + list(code.co_consts if code else ())
    if isinstance(thing, (list, tuple)) and depth < 4:
        return [number for item in thing for number in numbers_in(item, depth + 1)]
    return []


def _config(optimizer: Any) -> Dict[str, Any]:
    """With a plain rate, since a user's own schedule seldom has a get_config."""
    holder, key = (optimizer._hyper, "learning_rate") if _is_legacy(optimizer) else (vars(optimizer), "_learning_rate")
    # The get_config of early Keras 3 fails on a bare number.
    wants_tensor = hasattr(optimizer, "_get_current_learning_rate") and tf.executing_eagerly()
    source, holder[key] = holder[key], tf.constant(0.1) if wants_tensor else 0.1
    try:
        config = optimizer.get_config()
    finally:
        holder[key] = source
    config.update({"jit_compile": False} if "jit_compile" in config else {})
    return config


def settings(optimizer: Any) -> Dict[str, Any]:
    held = {name.lstrip("_").replace("use_", ""): value for name, value in vars(optimizer).items()}
    if not is_tf_train(optimizer):
        held.update(_config(optimizer))
    return {name: float(value) for name, value in held.items() if isinstance(value, (int, float, np.number))}


class StubWeight(NamedTuple):
    """All of a weight that an optimizer may go by."""

    name: str
    is_vector: bool
    is_sparse: bool
    is_decayed: bool

    @classmethod
    def of(cls, optimizer: Any, variable: Any, is_sparse: bool) -> "StubWeight":
        is_decayed = not hasattr(optimizer, "_use_weight_decay") or bool(optimizer._use_weight_decay(variable))
        name = "kernel" if is_frameworks(type(optimizer)) else variable.name.partition(":")[0]
        by_shape = not is_frameworks(type(optimizer)) or type(optimizer).__name__ in ("Adafactor", "Muon")
        return cls(name, by_shape and len(variable.shape) < 2 and not is_sparse, is_sparse, is_decayed)

    def shaped(self, values: np.ndarray, dtype: Any) -> np.ndarray:
        return values.astype(dtype).reshape(-1 if self.is_vector else values.shape)


def _rule_alone(optimizer: Any, rate: Any) -> Any:
    """The same optimizer, with no state."""
    if is_tf_train(optimizer):
        other = copy.copy(optimizer)
        vars(other).update({"_slots": {}, "_non_slot_dict": {}, _rate_attribute(optimizer): rate})
        vars(other).update((name, {}) for name in vars(optimizer) if name.endswith("_dependency_names"))
        vars(other).update((name, []) for name in vars(optimizer) if name.endswith("_checkpoint_dependencies"))
        return other
    return _rebuilt(optimizer, _config(optimizer), rate)


def _rebuilt(optimizer: Any, config: Dict[str, Any], rate: Any) -> Any:
    cls, config = type(optimizer), {name: value for name, value in config.items() if name not in _NOT_THE_RULE}
    if is_frameworks(cls.__init__) or not is_frameworks(cls.get_config):
        other = cls.from_config(dict(config, learning_rate=rate))
    else:  # the config is its base class's, and need not fit its constructor
        known = {name.lstrip("_"): value for name, value in vars(optimizer).items()}
        known.update(config, **dict.fromkeys(_RATE_NAMES, rate))
        parameters = inspect.signature(cls).parameters
        passed_on = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        rest = {name: known[name] for name in config if passed_on and name not in ("name", "learning_rate")}
        other = cls(**dict(rest, **{name: known[name] for name in parameters if name in known}))
    # A subclass may keep settings that its config leaves out.
    for name, value in vars(optimizer).items() if not is_frameworks(type(optimizer)) else ():
        is_names = isinstance(value, (list, tuple)) and value and all(isinstance(each, str) for each in value)
        if is_names or (isinstance(value, float) and name not in _NOT_THE_RULE + _RATE_NAMES):
            vars(other)[name] = value
    return other


def stub_moves(
    optimizer: Any, weight: StubWeight, rates: Sequence[float], around: Description, renewed: bool = False
) -> np.ndarray:
    """In float64, which resolves the smallest decay; an optimizer of the user's own may insist on float32."""
    in_graph = not tf.executing_eagerly() or is_tf_train(optimizer)

    def moves(dtype: Any) -> np.ndarray:
        with (_graph_stub if in_graph else _eager_stub)(optimizer, weight, dtype, renewed) as update:
            return respond(lambda *given: update(*given).reshape(stub()[0].shape), rates, around).astype(dtype)

    try:
        return moves(np.float64)
    except (TypeError, ValueError, tf.errors.OpError):
        return moves(np.float32)


def _as_given(gradient: Any, weight: StubWeight) -> Any:
    if not weight.is_sparse:
        return gradient
    rows = tf.cast(tf1.where(tf.reduce_any(tf.not_equal(gradient, 0), 1))[:, 0], tf.int32)
    return tf.IndexedSlices(tf.gather(gradient, rows), rows, tf.shape(gradient))


@contextlib.contextmanager
def _eager_stub(optimizer: Any, weight: StubWeight, dtype: Any, renewed: bool) -> Iterator[Update]:
    make = sys.modules["keras"].Variable if is_keras_3(optimizer) else tf.Variable
    name = weight.name.rpartition("/")[2] if is_keras_3(optimizer) else weight.name
    variable = make(weight.shaped(stub()[0], dtype), dtype=np.dtype(dtype).name, name=name)
    made: List[Any] = []

    def update(weights: np.ndarray, gradient: np.ndarray, rate: float) -> np.ndarray:
        if renewed or not made:
            made.append(_rule_alone(optimizer, rate))
            if not weight.is_decayed:
                made[-1].exclude_from_weight_decay(var_list=[variable])
        variable.assign(weight.shaped(weights, dtype))
        made[-1].learning_rate = rate
        made[-1].apply_gradients([(_as_given(tf.constant(weight.shaped(gradient, dtype)), weight), variable)])
        return variable.numpy()

    yield update


@contextlib.contextmanager
def _graph_stub(optimizer: Any, weight: StubWeight, dtype: Any, renewed: bool) -> Iterator[Update]:
    config = None if is_tf_train(optimizer) else _config(optimizer)  # its variables belong to the graph now open
    with tf.Graph().as_default(), tf1.Session() as session:
        rate_input = tf1.placeholder(dtype, [])
        # Keras's optimizers refuse TensorFlow 1's default kind of variable.
        resource = None if config is None else True
        variable = tf1.Variable(weight.shaped(stub()[0], dtype), name=weight.name, use_resource=resource)
        gradient_input = tf1.placeholder(dtype, variable.shape)
        if config is None:
            other = _rule_alone(optimizer, rate_input)
        else:
            other = _rebuilt(optimizer, config, lambda: rate_input)
        counting = {} if is_frameworks(type(optimizer)) or config else {"global_step": tf1.train.create_global_step()}
        train = other.apply_gradients([(_as_given(gradient_input, weight), variable)], **counting)
        initialise = tf1.global_variables_initializer()
        session.run(initialise)

        def update(weights: np.ndarray, gradient: np.ndarray, rate: float) -> np.ndarray:
            session.run([initialise] * renewed)
            session.run(variable.initializer, {variable.initializer.inputs[1]: weight.shaped(weights, dtype)})
            session.run(train, {gradient_input: weight.shaped(gradient, dtype), rate_input: rate})
            return session.run(variable)

        yield update
