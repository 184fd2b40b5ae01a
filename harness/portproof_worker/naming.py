"""Finds the layers and variables of an eager reference, and gives each a unique, stable name."""

import collections
import types
from typing import Any, Container, Dict, Iterator, List, NamedTuple, Optional, Set, Tuple

import tensorflow as tf

from portproof_worker.versions import keras_package

# `held` is the variable as its owner holds it; `raw` is the tf.Variable inside.
Named = NamedTuple("Named", [("name", str), ("layer", str), ("held", Any), ("raw", Any), ("trainable", bool)])
_DEEPEST = 12


def is_layer(thing: Any) -> bool:
    return isinstance(thing, getattr(tf, "Module", ())) or keras_package(thing) is not None


def raw_variable(variable: Any) -> Any:
    """Keras 3 and mixed precision each wrap the tf.Variable."""
    inner = vars(variable).get("_variable", vars(variable).get("_value"))
    return variable if inner is None else inner


def identity(variable: Any) -> int:
    return id(raw_variable(variable).handle)


def unique(name: str, taken: Container[str]) -> str:
    candidate, count = name, 1
    while candidate in taken:
        count += 1
        candidate = "{}#{}".format(name, count)
    return candidate


def _is_variable(thing: Any) -> bool:
    return isinstance(thing, tf.Variable) or (hasattr(type(thing), "regularizer") and hasattr(type(thing), "assign"))


def _own_name(variable: Any) -> str:
    return str(variable.name).rpartition(":")[0] or str(variable.name)


def _join(*parts: str) -> str:
    return "/".join(part for part in parts if part)


class Names:
    """Names never change once given, so a later walk only adds what the first call or the losses made."""

    def __init__(self) -> None:
        self.variables: Dict[int, Named] = collections.OrderedDict()
        self.layers: Dict[int, Tuple[str, Any]] = {}
        self.bookkeeping: Set[int] = set()
        self._taken_layers: Set[str] = set()
        self._taken_variables: Set[str] = set()

    def walk(self, root: Any) -> List[Named]:
        """Name all that `root` holds, and return its variables."""
        found: List[Named] = []
        self._visit(root, "", set(), found, 0)
        return found

    def layer_name(self, layer_id: Optional[int]) -> Optional[str]:
        return self.layers[layer_id][0] if layer_id in self.layers else None

    def name_variable(self, variable: Any, layer: str = "", short: str = "", trainable: bool = True) -> Named:
        key = identity(variable)
        if key not in self.variables:
            scope, _, own = _own_name(variable).rpartition("/")
            layer = layer or scope
            name = unique(_join(layer, short or own), self._taken_variables)
            self._taken_variables.add(name)
            trainable = trainable and bool(variable.trainable)
            self.variables[key] = Named(name, layer or name, variable, raw_variable(variable), trainable)
        return self.variables[key]

    def _name_layer(self, layer: Any, *candidates: str) -> str:
        if id(layer) not in self.layers:
            free = [name for name in candidates if name not in self._taken_layers]
            name = free[0] if free else unique(candidates[-1], self._taken_layers)
            self._taken_layers.add(name)
            self.layers[id(layer)] = (name, layer)
        return self.layers[id(layer)][0]

    def _visit(self, thing: Any, path: str, seen: Set[int], found: List[Named], depth: int) -> None:
        if id(thing) in seen or depth > _DEEPEST:
            return
        seen.add(id(thing))
        if _is_variable(thing):
            layer, _, attribute = path.rpartition("/")
            scoped = "/" in _own_name(thing) and _own_name(thing) not in self._taken_variables
            found.append(self.name_variable(thing) if scoped else self.name_variable(thing, layer, attribute))
        elif keras_package(thing):
            own = self._name_layer(thing, thing.name, _join(path, thing.name))
            self._visit_keras(thing, own, seen, found, None)
        elif hasattr(thing, "update_state"):
            self.bookkeeping.update(map(identity, getattr(thing, "variables", ())))
        elif not hasattr(thing, "apply_gradients"):
            before = len(found)
            for key, member in _members(thing):
                self._visit(member, _join(path, key), seen, found, depth + 1)
            if is_layer(thing):
                own_variables = [member for _, member in _members(thing) if _is_variable(member)]
                # A tf.Module works without super().__init__(), but then has no name.
                scope = thing.name_scope.name.rstrip("/") if hasattr(thing, "name") else type(thing).__name__
                if own_variables:
                    self._name_layer(thing, self.variables[identity(own_variables[0])].layer)
                elif found[before:] and found[before].layer.startswith(scope + "/"):
                    self._name_layer(thing, scope)
                else:
                    self._name_layer(thing, path or getattr(thing, "name", scope))

    def _visit_keras(self, layer: Any, name: str, seen: Set[int], found: List[Named], owner: Optional[str]) -> None:
        """`owner` stands in for a recurrent cell, which people know by the layer that runs it."""
        if hasattr(layer, "update_state"):
            self.bookkeeping.update(map(identity, layer.variables))
            return
        for child in layer._flatten_layers(include_self=False, recursive=False):
            if id(child) in seen:
                continue
            seen.add(id(child))
            if child is getattr(layer, "cell", None):
                self.layers.setdefault(id(child), (name, child))
                self._visit_keras(child, name, seen, found, name)
                continue
            nested = _join(name, child.name)
            candidates = (child.name, nested) if hasattr(layer, "train_step") else (nested,)
            self._visit_keras(child, self._name_layer(child, *candidates), seen, found, None)
        for metric in vars(layer).get("_metrics", ()):
            self.bookkeeping.update(map(identity, metric.variables))
        for variable in _own_keras_weights(layer):
            if identity(variable) not in self.bookkeeping:
                found.append(self.name_variable(variable, owner or name, trainable=bool(layer.trainable)))


def _own_keras_weights(layer: Any) -> List[Any]:
    own: List[Any] = []
    for attribute in (
        "_trainable_variables",
        "_non_trainable_variables",
        "_trainable_weights",
        "_non_trainable_weights",
    ):
        own.extend(vars(layer).get(attribute, ()))
    # Keras 3 doesn't track a bare tf.Variable.
    own.extend(member for member in vars(layer).values() if isinstance(member, tf.Variable))
    return [variable for variable in own if _is_variable(variable) and hasattr(raw_variable(variable), "handle")]


def _members(thing: Any) -> Iterator[Tuple[str, Any]]:
    if isinstance(thing, (dict, collections.abc.Mapping)):
        return ((str(key), member) for key, member in thing.items())
    if isinstance(thing, (list, tuple)):
        return ((str(index), member) for index, member in enumerate(thing))
    if isinstance(thing, types.MethodType):
        return _members(thing.__self__)
    package = type(thing).__module__.partition(".")[0]
    if is_layer(thing) or type(thing).__name__ == "_UserObject" or package not in ("builtins", "tensorflow", "numpy"):
        members = getattr(thing, "__dict__", {})
        return ((key, member) for key, member in list(members.items()) if not key.startswith(("_self_", "_tf_")))
    return iter(())
