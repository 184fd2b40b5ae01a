"""What a Keras model says of itself: its inputs, how to call it, and the loss that it was compiled with."""

import collections
import contextlib
import dis
import inspect
from typing import Any, Dict, Iterable, List, Optional, Sequence, Set, Tuple

import tensorflow as tf
from tensorflow.python.util import nest

from portproof_shared.reachable import codes_in
from portproof_worker.naming import unique
from portproof_worker.notes import replaced
from portproof_worker.versions import is_frameworks, keras_package

_BATCH = 2
_OPEN_IMAGE_SIZE, _OPEN_LENGTH = 32, 8


def declared_inputs(model: Any) -> List[Any]:
    if not keras_package(model):
        return []
    try:
        return list(getattr(model, "inputs", None) or ())
    except (AttributeError, ValueError):  # a Sequential that isn't built
        return []


def fixed_axes(layers: Iterable[Any], shape: Sequence[int]) -> Set[int]:
    """The axes that a model among these layers declares fixed for an input of this shape, enforced or not."""
    models = [inner for layer in layers if keras_package(layer) for inner in _all_layers(layer)]
    declared = [tf.TensorShape(tensor.shape) for model in models for tensor in declared_inputs(model)]
    fitting = [sizes.as_list() for sizes in declared if sizes.ndims and sizes[1:].is_compatible_with(shape[1:])]
    return {axis for sizes in fitting for axis, size in enumerate(sizes) if size}


def input_specs(model: Any) -> List[Dict[str, Any]]:
    """The inputs that the model declares, as port.toml would state them."""
    tensors = declared_inputs(model)
    if not tensors:
        return []
    names = getattr(model, "input_names", None) or [tensor.name.partition(":")[0] for tensor in tensors]
    vocabularies = [layer.input_dim for layer in _all_layers(model) if type(layer).__name__ == "Embedding"]
    specs = []
    for name, tensor in zip(names, tensors):
        open_size = _OPEN_IMAGE_SIZE if len(tensor.shape) > 3 else _OPEN_LENGTH
        sizes = tf.TensorShape(tensor.shape).as_list()
        shape = [sizes[0] or _BATCH] + [size or open_size for size in sizes[1:]]
        dtype = getattr(tensor.dtype, "name", tensor.dtype)
        dtype = "float32" if dtype == "bfloat16" else dtype  # NumPy lacks it, and Keras casts
        if _feeds_embedding(tensor, model) and "float" in dtype:
            dtype = "int32"  # keras.Input is float32 unless told, even for tokens
        span = [0, min(vocabularies or [10])] if "int" in dtype else None
        specs.append({"name": name, "shape": shape, "dtype": dtype, "range": span, "file": None})
    return specs


def _all_layers(layer: Any) -> List[Any]:
    if hasattr(layer, "_flatten_layers"):
        return list(layer._flatten_layers())
    return [layer] + [inner for child in getattr(layer, "layers", ()) for inner in _all_layers(child)]


def _feeds_embedding(tensor: Any, model: Any) -> bool:
    return any(
        any(given is tensor for given in nest.flatten(node.input_tensors))
        for layer in model.layers
        if type(layer).__name__ == "Embedding"
        for node in layer._inbound_nodes
    )


def call(model: Any, inputs: Dict[str, Any], training: bool) -> Any:
    """Call a Keras layer on the inputs in order, packed as it expects."""
    values, mode = list(inputs.values()), {"training": training}
    if tf.__version__.startswith("1.") and "training" not in inspect.signature(model.call).parameters:
        keras_package(model).backend.set_learning_phase(int(mode.pop("training")))  # type: ignore[union-attr]
    structure = getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", None))
    if isinstance(structure, collections.abc.Mapping) and set(structure) == set(inputs):
        return model(dict(inputs), **mode)
    if isinstance(structure, collections.abc.Mapping) and len(structure) == len(values):
        return model(dict(zip(structure, values)), **mode)
    if len(values) == 1:
        return model(values[0], **mode)
    parameters = inspect.signature(model.call).parameters.values()
    positional = [p for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD and p.name != "training"]
    if declared_inputs(model) or len([p for p in positional if p.name != "mask" or p.default is p.empty]) == 1:
        return model(values, **mode)
    return model(*values, **mode)


def is_compiled(model: Any) -> bool:
    flags = ("compiled", "_is_compiled", "loss_functions")
    return bool(keras_package(model)) and any(getattr(model, flag, False) for flag in flags)


def has_loss(model: Any) -> bool:
    """Whether the model was compiled with a loss that compares its outputs with targets."""
    return is_compiled(model) and bool(getattr(model, "loss", None))


def adds_losses(model: Any) -> bool:
    """Whether a model that was compiled with no loss has one all the same, as a variational autoencoder does."""
    if not hasattr(model, "train_step"):
        return bool(model.losses)
    is_own = own_train_step(model) or _overridden(model, "compute_loss")
    return bool(is_own) or any(_calls_add_loss(layer) for layer in _all_layers(model))


def own_train_step(model: Any) -> Optional[Any]:
    """The function that fit() would run, if it is not Keras's."""
    return _overridden(model, "train_step")


def _overridden(model: Any, method: str) -> Optional[Any]:
    function = inspect.unwrap(getattr(type(model), method)) if is_compiled(model) and hasattr(model, method) else None
    return function if function and not is_frameworks(function) else None


def has_one_total(model: Any) -> bool:
    """A train_step that takes several gradients, as a GAN's does, has no one loss."""
    step = own_train_step(model)
    loads = [each.argval for code in (codes_in(step.__code__) if step else ()) for each in dis.get_instructions(code)]
    return sum(name in ("gradient", "minimize", "compute_gradients") for name in loads if isinstance(name, str)) <= 1


def as_data(model: Any, inputs: Dict[str, Any], targets: Dict[str, Any]) -> Any:
    """A batch as fit() hands it to train_step."""
    x, y = (tuple(each.values()) if len(each) > 1 else _one_or_all(each) for each in (inputs, targets))
    if isinstance(getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", None)), collections.abc.Mapping):
        x = dict(inputs)
    if isinstance(getattr(model, "loss", None), collections.abc.Mapping) and set(model.loss) == set(targets):
        y = dict(targets)
    return (x, y) if targets else x


class _Differentiated(BaseException):
    """Ends a train_step where it asks for its gradient. Keras rewrites any ordinary exception."""


def train_step_terms(model: Any, inputs: Dict[str, Any], targets: Dict[str, Any]) -> Dict[str, Any]:
    """The total is whatever the model's own train_step differentiates, before any loss scaling."""

    def stop(tape: Any, target: Any, *args: Any, **kwargs: Any) -> None:
        raise _Differentiated(target)

    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(tf.GradientTape, "gradient", stop))
        for scaling in filter(lambda name: hasattr(model.optimizer, name), ("scale_loss", "get_scaled_loss")):
            stack.enter_context(replaced(type(model.optimizer), scaling, lambda self, loss: loss))
        try:
            own_train_step(model)(model, as_data(model, inputs, targets))  # type: ignore[misc]
        except _Differentiated as stopped:
            totals = [tf.reduce_sum(each) if each.shape.ndims else each for each in nest.flatten(stopped.args[0])]
            return {"total": sum(totals[1:], totals[0])}
    raise ValueError("train_step takes no gradient from a GradientTape. Define losses().")


def _calls_add_loss(layer: Any) -> bool:
    code = getattr(inspect.unwrap(type(layer).call), "__code__", None)
    return "add_loss" in getattr(code, "co_names", ())


def loss_terms(model: Any, inputs: Dict[str, Any], outputs: Any, targets: Dict[str, Any]) -> Dict[str, Any]:
    """The terms as Keras logs them, before `loss_weights`, and the total that `fit` would minimise."""
    regularisers, added = _further_losses(model, list(inputs.values()))
    extra: Dict[str, Any] = collections.OrderedDict()
    if regularisers:
        extra["regularization"] = tf.add_n([tf.reduce_sum(term) for term in regularisers])
    for term in added:
        extra[unique("add_loss", extra)] = tf.reduce_sum(term)
    compute = _compute_in_graph_mode if _is_of_graph_mode(model) else _compute
    y = _pack_targets(model, outputs, targets)
    computed, total = compute(model, _one_or_all(inputs), y, outputs, list(extra.values()))

    terms: Dict[str, Any] = collections.OrderedDict()
    output_names = sorted(outputs) if isinstance(outputs, dict) else getattr(model, "output_names", None) or ()
    for index, (name, value) in enumerate(computed):
        by_output = len(computed) == len(output_names) > 1
        terms[unique(output_names[index] + "_loss" if by_output else name, terms)] = value
    terms.update(extra)
    terms["total"] = total
    return terms


def _is_of_graph_mode(model: Any) -> bool:
    return hasattr(model, "loss_functions")


def _further_losses(model: Any, inputs: List[Any]) -> Tuple[List[Any], List[Any]]:
    """The regularisers, and what add_loss was given."""
    if _is_of_graph_mode(model):
        return model.get_losses_for(None), model.get_losses_for(inputs)
    # A regulariser is computed anew at each look; what add_loss was given is the same tensor.
    first_look, second_look = list(model.losses), list(model.losses)
    kept = {id(term) for term in second_look}
    return [term for term in first_look if id(term) not in kept], [term for term in first_look if id(term) in kept]


def _compute(model: Any, x: Any, y: Any, outputs: Any, extra: List[Any]) -> Tuple[List[Tuple[str, Any]], Any]:
    """Keras computes the total, and each loss object that it calls on the way gives a term."""
    base = keras_package(model).losses.Loss  # type: ignore[union-attr]
    evaluate = base.__call__
    computed: List[Tuple[str, Any]] = []
    depth: List[Any] = []

    def evaluate_and_keep(loss: Any, *args: Any, **kwargs: Any) -> Any:
        depth.append(loss)
        try:
            value = evaluate(loss, *args, **kwargs)
        finally:
            depth.pop()
        if not depth:
            computed.append((loss.name or "loss", value))
        return value

    with replaced(base, "__call__", evaluate_and_keep), replaced(type(model), "losses", extra):
        if hasattr(model, "compute_loss"):
            return computed, model.compute_loss(x, y, outputs, None)
        return computed, model.compiled_loss(y, outputs, regularization_losses=extra)


def _compute_in_graph_mode(
    model: Any, x: Any, y: Any, outputs: Any, extra: List[Any]
) -> Tuple[List[Tuple[str, Any]], Any]:
    """This Keras tied its total to its own placeholders, so the same sum is made again."""
    weights = model.loss_weights or [1.0] * len(model.output_names)
    if isinstance(weights, dict):
        weights = [weights.get(name, 1.0) for name in model.output_names]
    parts = zip(model.loss_functions, weights, nest.flatten(outputs))
    computed, weighted = [], []
    for (loss, weight, output), target in zip([part for part in parts if part[0] is not None], nest.flatten(y)):
        if target.shape.ndims == 1 and output.shape.ndims > 1:
            target = tf.expand_dims(target, 1)
        value = tf.reduce_mean(loss(tf.cast(target, output.dtype), output))
        computed.append((getattr(loss, "name", None) or getattr(loss, "__name__", "loss"), value))
        weighted.append(value if weight == 1 else weight * value)
    return computed, tf.add_n(weighted + extra)


def _one_or_all(tensors: Dict[str, Any]) -> Optional[Any]:
    values = list(tensors.values())
    return values[0] if len(values) == 1 else values or None


def _pack_targets(model: Any, outputs: Any, targets: Dict[str, Any]) -> Any:
    if isinstance(outputs, dict) and len(outputs) == len(targets):
        return dict(targets) if set(outputs) == set(targets) else dict(zip(outputs, targets.values()))
    names = getattr(model, "output_names", None) or ()
    if len(targets) > 1 and set(names) == set(targets):
        return [targets[name] for name in names]
    return _one_or_all(targets)
