"""One face for the optimizers of Keras 3, Keras 2 (new and legacy) and tf.train."""

import contextlib
import copy
import sys
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence, Tuple

import numpy as np
import tensorflow as tf

from portproof_shared.training_probes import Description, respond, stand_in
from portproof_worker.notes import replaced
from portproof_worker.versions import tf1

Pairs = List[Tuple[Any, Any]]  # (gradient, variable)

# (the end of a module's name, its base class of optimizers, the method through which every update passes)
_BASES = (
    ("optimizers.base_optimizer", "BaseOptimizer", "apply"),
    ("optimizers.optimizer", "_BaseOptimizer", "apply_gradients"),
    ("optimizer_experimental.optimizer", "_BaseOptimizer", "apply_gradients"),
    ("optimizer_v2", "OptimizerV2", "apply_gradients"),
    ("python.training.optimizer", "Optimizer", "apply_gradients"),
)
# Seen on the real weights, so the stand-in does without them.
_NOT_THE_RULE = ("clipnorm", "clipvalue", "global_clipnorm", "gradient_accumulation_steps", "loss_scale_factor")


@contextlib.contextmanager
def intercepted(handle: Callable[[Any, Pairs, Any, Callable[[Any], Any]], Any]) -> Iterator[None]:
    """Every update becomes `handle(optimizer, pairs, global_step, proceed)`; `proceed(optimizer)` makes it."""

    def wrap(original: Callable[..., Any], method: str) -> Callable[..., Any]:
        def apply(optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
            variables = list(optimizer._trainable_variables if trainable_variables is None else trainable_variables)
            pairs = list(zip(grads, variables))
            return handle(optimizer, pairs, None, lambda other: original(other, grads, variables))

        def apply_gradients(optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
            pairs = list(grads_and_vars)
            global_step = kwargs.get("global_step", args[0] if args and is_tf_train(optimizer) else None)
            return handle(optimizer, pairs, global_step, lambda other: original(other, pairs, *args, **kwargs))

        return apply if method == "apply" else apply_gradients

    bases = {}
    for name, module in list(sys.modules.items()):
        for ending, base, method in _BASES:
            if name.endswith(ending) and name.startswith(("keras", "tf_keras", "tensorflow")) and base in vars(module):
                bases[vars(module)[base]] = method
    with contextlib.ExitStack() as stack:
        for base, method in bases.items():
            stack.enter_context(replaced(base, method, wrap(getattr(base, method), method)))
        yield


def is_tf_train(optimizer: Any) -> bool:
    return isinstance(optimizer, tf1.train.Optimizer)


def _is_legacy(optimizer: Any) -> bool:
    return hasattr(optimizer, "_hyper")


def clipped(optimizer: Any, pairs: Pairs) -> Pairs:
    """The gradients after the optimizer's own clipping."""
    gradients, variables = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if hasattr(optimizer, "_transform_gradients"):
        return list(optimizer._transform_gradients(pairs))
    if hasattr(optimizer, "_clip_gradients"):
        return list(zip(optimizer._clip_gradients(gradients), variables))
    return pairs


def counter(optimizer: Any) -> Optional[Any]:
    """The variable in which a Keras optimizer counts its calls."""
    if is_tf_train(optimizer):
        return None
    if _is_legacy(optimizer) or not hasattr(optimizer, "_iterations"):  # early Keras 3 has only the public one
        return optimizer.iterations
    return optimizer._iterations


def calls_per_update(optimizer: Any) -> int:
    return getattr(optimizer, "gradient_accumulation_steps", None) or 1


def _rate_attribute(optimizer: Any) -> str:
    return "_lr" if is_tf_train(optimizer) and hasattr(optimizer, "_lr") else "_learning_rate"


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


def decays(optimizer: Any, variable: Any) -> bool:
    if hasattr(optimizer, "_is_excluded_from_weight_decay"):
        return not optimizer._is_excluded_from_weight_decay(variable)
    return not hasattr(optimizer, "_use_weight_decay") or bool(optimizer._use_weight_decay(variable))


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


def _unused_copy(optimizer: Any, rate: Any, without: Sequence[str] = ()) -> Any:
    if is_tf_train(optimizer):
        other = copy.copy(optimizer)
        vars(other).update({"_slots": {}, "_non_slot_dict": {}, _rate_attribute(optimizer): rate})
        vars(other).update((name, {}) for name in vars(optimizer) if name.endswith("_dependency_names"))
        vars(other).update((name, []) for name in vars(optimizer) if name.endswith("_checkpoint_dependencies"))
        return other
    config = {name: value for name, value in _config(optimizer).items() if name not in without}
    other = type(optimizer).from_config(dict(config, learning_rate=rate))
    # A subclass may keep settings that its config leaves out.
    for name, value in vars(optimizer).items():
        if isinstance(value, float) and not name.startswith("_") and name not in without:
            vars(other)[name] = value
    return other


def unused_copy(optimizer: Any) -> Any:
    """The same optimizer with no state, so that the user's own is left as it was. They share their rate."""
    source = rate_source(optimizer)
    other = _unused_copy(optimizer, source if callable(source) or is_tf_train(optimizer) else 0.1)
    if _is_legacy(optimizer):
        other._hyper["learning_rate"] = source
    elif not is_tf_train(optimizer):
        vars(other).update({name: value for name, value in vars(optimizer).items() if name.startswith("_exclude_")})
        vars(other)["_learning_rate"] = source
    return other


def stand_in_moves(optimizer: Any, decayed: bool, rates: Sequence[float], around: Description) -> np.ndarray:
    """In float64, which resolves the smallest decay; an optimizer of the user's own may insist on float32."""
    in_graph = is_tf_train(optimizer) or not tf.executing_eagerly()
    moves = _graph_moves if in_graph else _eager_moves
    try:
        return moves(optimizer, decayed, np.float64, rates, around)
    except (TypeError, ValueError, tf.errors.OpError):
        return moves(optimizer, decayed, np.float32, rates, around).astype(np.float32)


def _rule_alone(optimizer: Any, rate: Any) -> Any:
    return _unused_copy(optimizer, rate, (*_NOT_THE_RULE, "use_ema", "decay"))


def _eager_moves(optimizer: Any, decayed: bool, dtype: Any, rates: Sequence[float], around: Description) -> np.ndarray:
    other = _rule_alone(optimizer, rates[0])
    variable = tf.Variable(stand_in()[0].astype(dtype), name="kernel")
    if not decayed:
        other.exclude_from_weight_decay(var_list=[variable])

    def update(weights: np.ndarray, gradient: np.ndarray, rate: float) -> np.ndarray:
        variable.assign(weights.astype(dtype))
        other.learning_rate = rate
        other.apply_gradients([(tf.constant(gradient.astype(dtype)), variable)])
        return variable.numpy()

    return respond(update, rates, around)


def _graph_moves(optimizer: Any, decayed: bool, dtype: Any, rates: Sequence[float], around: Description) -> np.ndarray:
    config = None if is_tf_train(optimizer) else _config(optimizer)  # its variables belong to the graph now open
    with tf.Graph().as_default(), tf1.Session() as session:
        rate_input = tf1.placeholder(dtype, [])
        # Keras's optimizers refuse TensorFlow 1's default kind of variable.
        variable = tf1.Variable(stand_in()[0].astype(dtype), use_resource=None if config is None else True)
        gradient_input = tf1.placeholder(dtype, variable.shape)
        if config is None:
            other = _rule_alone(optimizer, rate_input)
        else:
            config = {name: value for name, value in config.items() if name not in (*_NOT_THE_RULE, "decay")}
            other = type(optimizer).from_config(dict(config, learning_rate=lambda: rate_input))
        train = other.apply_gradients([(gradient_input, variable)])
        session.run(tf1.global_variables_initializer())

        def update(weights: np.ndarray, gradient: np.ndarray, rate: float) -> np.ndarray:
            session.run(variable.initializer, {variable.initializer.inputs[1]: weights})
            session.run(train, {gradient_input: gradient, rate_input: rate})
            return session.run(variable)

        return respond(update, rates, around)
