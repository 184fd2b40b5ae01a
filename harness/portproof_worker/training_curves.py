"""The reference's first steps, for real: each loss term before each step, and the random draws that it used."""

import collections
import contextlib
from typing import Any, Callable, Dict, Iterator, List, Mapping, Optional, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import gen_random_ops

from portproof_shared.operations import DRAWS
from portproof_shared.training_probes import Arrays
from portproof_worker import taps
from portproof_worker import training_optimizers as optimizers
from portproof_worker.nodes import ancestors
from portproof_worker.notes import replaced
from portproof_worker.observing import tapped
from portproof_worker.training_steps import apply_default, call_step, eagerly, gradients_through, train_op


class Run:
    def __init__(self) -> None:
        self.curves: Dict[str, List[float]] = collections.OrderedDict()
        self.draws: List[Arrays] = []
        self.shared = True  # each step drew what the losses before it drew, and nothing else


def first_steps(side: Any, batches: Sequence[int]) -> Run:
    """Train from the side's current weights, which come back afterwards."""
    run = Run()
    with side.preserved(), (_graph_stepper if side.graph_mode else _eager_stepper)(side, run) as step:
        for index in batches:
            batch = side.batch(index)
            traced = side.traced("losses", batch)
            taps.drain()
            takes_own_pass = side.graph_mode or side.functions.has("step")
            with side.preserved(traced.exported.written if takes_own_pass else ()):
                fetched = traced.run(batch)
            side.reset()
            for term, value in fetched["outputs"].items():
                run.curves.setdefault(term, []).append(float(value))
            run.draws.append(tapped(traced, taps.drain())["draws"])
            if index != batches[-1]:
                step(batch, fetched["gradients"], _Draws(run))
    return run


class _Draws:
    """Hands a step the draws that the losses just made, in their order."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._left = list(run.draws[-1].values())

    def take(self, shape: Sequence[Any]) -> Optional[np.ndarray]:
        """`shape` may have unknown sizes."""
        fits = self._left and tf.TensorShape(shape).is_compatible_with(self._left[0].shape)
        self._run.shared = self._run.shared and bool(fits)
        return self._left.pop(0) if fits else None


Stepper = Callable[[Mapping[str, np.ndarray], Arrays, _Draws], None]


@contextlib.contextmanager
def _eager_stepper(side: Any, run: Run) -> Iterator[Stepper]:
    copies: Dict[int, Any] = {}
    with contextlib.ExitStack() as stack:

        def update(optimizer: Any, pairs: Any, global_step: Any, proceed: Callable[[Any], Any]) -> Any:
            count = optimizers.counter(optimizer) if global_step is None else global_step
            if id(optimizer) not in copies:
                copies[id(optimizer)] = optimizers.unused_copy(optimizer)
                if count is not None:
                    stack.callback(count.assign, count.numpy())
                    count.assign(0)
            if count is not None and global_step is None:
                count.assign_add(1)  # the user's step may read it
            return proceed(copies[id(optimizer)])

        def step(batch: Mapping[str, np.ndarray], gradients: Arrays, draws: _Draws) -> None:
            with optimizers.intercepted(update):
                if side.functions.has("step"):
                    with eagerly(), _dictated(draws), gradients_through(_dense):
                        call_step(side, side, side.tensors(batch))
                    side.reset()
                else:
                    pairs = [(tf.constant(value), side.variables[name]) for name, value in gradients.items()]
                    apply_default(side, side.optimizer, pairs)

        yield step


@contextlib.contextmanager
def _dictated(draws: _Draws) -> Iterator[None]:
    from tensorflow.python.ops import gen_stateless_random_ops, gen_stateless_random_ops_v2

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def draw(*args: Any, **kwargs: Any) -> Any:
            own = original(*args, **kwargs)
            given = draws.take(own.shape)
            return own if given is None else tf.cast(given, own.dtype)

        return draw

    with contextlib.ExitStack() as stack:
        for module in (gen_random_ops, gen_stateless_random_ops, gen_stateless_random_ops_v2):
            for name, function in list(vars(module).items()):
                if name.islower() and name.title().replace("_", "") in DRAWS:
                    stack.enter_context(replaced(module, name, wrap(function)))
        yield


@contextlib.contextmanager
def _graph_stepper(side: Any, run: Run) -> Iterator[Stepper]:
    side.traced("losses", side.batch())
    with side.use(side.batch()) as use:
        with gradients_through(_dense):
            train = train_op(side, use)
        side.start(use)
        weights = {name: variable for name, variable in use.variables().items() if name in side.weights}
        random = _random_operations(use.session.graph, weights.values())

        def step(batch: Mapping[str, np.ndarray], gradients: Arrays, draws: _Draws) -> None:
            feed = use.feed(batch)
            for tensor in random:
                given = draws.take(tensor.shape)
                if given is None or tensor.op._get_control_flow_context() is not None:
                    run.shared = False
                else:
                    feed[tensor] = given
            with side.functions.running("The train op of " + side.functions.label):
                use.session.run(train, feed)
            side.set_weights(use.session.run(weights))

        yield step


def _dense(source: Any, gradient: Any) -> Any:
    """Some optimizers skip the rows that a sparse gradient lacks. PyTorch's don't, so the curves would part."""
    return tf.convert_to_tensor(gradient)


def _random_operations(graph: Any, variables: Any) -> List[Any]:
    """The draws of a step, in the order in which they were written: all but the initialisers'."""
    first_values = {operation for variable in variables for operation in ancestors(variable.initializer)}
    return [op.outputs[0] for op in graph.get_operations() if op.type in DRAWS and op not in first_values]
