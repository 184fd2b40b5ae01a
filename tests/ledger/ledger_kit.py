"""Sides made of plain functions, and a reference whose twin is wrong."""

import contextlib
import types
from dataclasses import replace
from unittest import mock

import keras
import tensorflow as tf
import torch
from forward.forward_kit import Net, stack
from keras import layers
from torch import nn

import portproof
from portproof.frontends.twin.registry import RULES

SHAPE = (6, 5)


def side(build, **functions):
    module = types.ModuleType("side")
    vars(module).update(functions, build=build)
    return module


def dense(middle=tf.tanh):
    return stack(
        SHAPE, layers.Dense(6), middle if isinstance(middle, keras.Layer) else layers.Lambda(middle), layers.Dense(3)
    )


def linear(middle=torch.tanh, last=lambda x: x):
    return Net(lambda m, x: last(m.out(middle(m.hidden(x)))), hidden=nn.Linear(5, 6), out=nn.Linear(6, 3))


def their_loss(model, x, y):
    return {"fit": tf.reduce_mean(tf.square(model(x, training=True) - y))}


def our_loss(model, x, y):
    return {"fit": (model(x) - y).square().mean()}


def with_losses(reference, port, theirs=their_loss, ours=our_loss, **options):
    sides = side(reference, losses=theirs), side(port, losses=ours)
    options.setdefault("checks", "architecture,weights,forward,losses,gradients")
    return portproof.compare(*sides, {"x": SHAPE}, targets={"y": (6, 3)}, **options)


@contextlib.contextmanager
def twin_gets_wrong(operation, compute):
    with mock.patch.dict(RULES, {operation: replace(RULES[operation], compute=compute)}):
        yield
