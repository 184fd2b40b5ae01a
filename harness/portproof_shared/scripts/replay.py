"""Running part of a watched step again, from other data."""

import collections
from typing import Any, Callable, Dict, Iterable, List, Mapping, Sequence, Set, Tuple

from portproof_shared.scripts import flow
from portproof_shared.scripts.flow import Op, Value


def replay(
    roots: Sequence[Value],
    given: Mapping[Value, Any],
    leaf: Callable[[Value], Any],
    run: Callable[[Op, List[Any]], Sequence[Any]],
    also: Iterable[Op] = (),
) -> List[Any]:
    """The roots' tensors. `leaf` makes one from its recorded content, and `run` gives an operation's results."""
    stops = set(given) | upstream(given)
    known: Dict[Value, Any] = dict(given)
    made: Dict[Op, Sequence[Any]] = {}

    def tensor(value: Value) -> Any:
        if value not in known:
            known[value] = leaf(value) if value.op is None or value in stops else made[value.op][value.index]
        return known[value]

    for op in flow.ancestry(roots, stops, also):
        made[op] = run(op, [tensor(value) for value in op.reads])
    return [tensor(root) for root in roots]


def upstream(given: Iterable[Value]) -> Set[Value]:
    """The data that the batch was made from. Beyond the batch, only its shape is ever read."""
    return {source for value in given for source in flow.sources(value) if source.is_data}


def slot_names(slots: Sequence[Sequence[bool]]) -> List[List[str]]:
    """For each phase, from whether each of its slots is a target."""
    names = []
    for number, targets in enumerate(slots, 1):
        prefix = "loss {} ".format(number) if len(slots) > 1 else ""
        roles = ["target" if is_target else "input" for is_target in targets]
        counts = [roles[: at + 1].count(role) for at, role in enumerate(roles)]
        names.append([prefix + role + " {}".format(n) * (roles.count(role) > 1) for role, n in zip(roles, counts)])
    return names


def output_groups(
    outputs: Sequence[Value], names: Mapping[Value, str], losses: Sequence[Value]
) -> Dict[Tuple[str, ...], List[int]]:
    """The positions of the outputs, by the names of the inputs that they are made of.

    Heads of one shape go by the targets that they are held to, whichever a script computes first.
    """
    ops = flow.ancestry(losses, names)

    def rank(item: Tuple[int, Value]) -> Tuple[List[int], List[str]]:
        return sorted(size or 0 for size in item[1].shape[1:]), _first_met(item[1], ops, names)

    groups: Dict[Tuple[str, ...], List[int]] = collections.OrderedDict()
    for position, value in sorted(enumerate(outputs), key=rank):
        read = tuple(sorted(names[source] for source in flow.sources(value, names) if source in names))
        groups.setdefault(read, []).append(position)
    return groups


def _first_met(output: Value, ops: Sequence[Op], names: Mapping[Value, str]) -> List[str]:
    after: Set[Any] = set()
    for op in ops:
        if any(each is output or each.op in after for each in op.operands):
            after.add(op)
            data = [each for each in op.operands if each.is_data]
            met = [names[source] for each in data for source in {each, *flow.sources(each, names)} if source in names]
            if met:
                return [min(met)]
    return []


def by_path(tensors: Sequence[Any]) -> Any:
    return tensors[0] if len(tensors) == 1 else list(tensors)


def by_term(losses: Sequence[Any]) -> Dict[str, Any]:
    if len(losses) == 1:
        return {"total": losses[0]}
    return collections.OrderedDict(("loss {}".format(number), loss) for number, loss in enumerate(losses, 1))
