"""The settings of port.toml, checked. Spellings that can mean only one thing are accepted."""

from __future__ import annotations

import math
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from portproof.ir.place import Place
from portproof.project.options import check_name
from portproof.project.spelling import suggest
from portproof.report.finding import CHECKS, SCRIPT_CHECKS

DEFAULT_BATCH = 2  # stands in for an open batch size; above 1, so that mixing of samples shows
MAX_INPUT_ELEMENTS = 2**27
MAX_AXES = 16
RESERVED_NAMES = ("model", "training", "optimizer", "scheduler")
DTYPES = ("float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool")
_DTYPE_SPELLINGS = {
    "float": "float32",
    "single": "float32",
    "fp32": "float32",
    "f32": "float32",
    "double": "float64",
    "fp64": "float64",
    "f64": "float64",
    "half": "float16",
    "fp16": "float16",
    "int": "int32",
    "long": "int64",
    "boolean": "bool",
}
_OPEN_SIZES = ("none", "null", "?", "-1", "batch", "n", "b")


def _dtype(text: Any) -> str:
    name = str(text).strip().lower().rpartition(".")[2]  # tf.float32, torch.long
    name = _DTYPE_SPELLINGS.get(name, name)
    if name not in (*DTYPES, "bfloat16"):
        raise ValueError(f"{text!r} is not a type that inputs can have.{suggest(name, DTYPES)}")
    return name


def _shape(value: Any) -> Any:
    if isinstance(value, str):
        value = [part.strip() for part in value.strip("()[], ").replace("x", ",").split(",")]
    if not isinstance(value, list | tuple):
        raise ValueError("write a list of sizes, batch axis first, such as [2, 32, 32, 3].")
    sizes = []
    for axis, size in enumerate(value):
        if str(size).strip().lower() in _OPEN_SIZES:
            if axis:
                raise ValueError(f"axis {axis} is {size}, but only the batch size may be left open. Give it a size.")
            size = DEFAULT_BATCH
        if len(str(size)) > 20:
            raise ValueError(f"the size of axis {axis} has too many digits.")
        if isinstance(size, bool) or not str(size).removesuffix(".0").isdecimal() or not int(float(size)):
            raise ValueError(f"axis {axis} is {size!r}, but a size is a whole number above 0.")
        sizes.append(int(float(size)))
    return sizes


def check_size(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) > MAX_AXES:
        raise ValueError(f"it has {len(shape)} axes, past the limit of {MAX_AXES} for one input.")
    if math.prod(shape) > MAX_INPUT_ELEMENTS:
        raise ValueError(
            f"{list(shape)} has {math.prod(shape):,} values, past the limit of {MAX_INPUT_ELEMENTS:,} for one input. "
            "Reduce the batch size (2 is enough) or the other sizes."
        )
    return shape


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _words(value: Any) -> Any:
    if isinstance(value, str):
        return shlex.split(value)
    return [str(each) if type(each) in (int, float) else each for each in value] if isinstance(value, list) else value


def _lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):  # pydantic would take it for 0 or 1
        raise ValueError(f"should be a number, not {str(value).lower()}.")
    return value


Count = Annotated[int, BeforeValidator(_not_a_switch)]
Tolerance = Annotated[float, Field(gt=0), BeforeValidator(_not_a_switch)]
Dtype = Annotated[str, BeforeValidator(_dtype), WithJsonSchema({"enum": [*DTYPES, "bfloat16"]})]
Check = Annotated[
    str, BeforeValidator(check_name), WithJsonSchema({"enum": list(dict.fromkeys(CHECKS + SCRIPT_CHECKS))})
]
Shape = Annotated[tuple[int, ...], BeforeValidator(_shape), AfterValidator(check_size)]
FilePath = Annotated[str, Field(min_length=1), AfterValidator(lambda path: path.strip().replace("\\", "/"))]
Paths = Annotated[tuple[FilePath, ...], BeforeValidator(_listed)]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        known = {}
        for key, value in table.items():
            name = key.strip().lower().replace("-", "_")
            if name not in cls.model_fields:
                raise ValueError(cls._unknown(key, name))
            if name in known:
                raise ValueError(f"`{name}` is given twice.")
            known[name] = value
        return known

    @classmethod
    def _unknown(cls, key: str, name: str) -> str:
        if name in ("samples", "require"):
            return f"`{key}` belongs at the top of the file, above the first [table]."
        return f"there is no key `{key}` here.{suggest(name, cls.model_fields)}"


class InputSpec(_Table):
    """One input or target, in the reference's layout. With `file`, the array in it settles shape and type."""

    shape: Shape | None = Field(default=None, description="In the reference's layout, batch axis first.")
    dtype: Dtype = "float32"
    range: tuple[float, float] | None = Field(
        default=None, description="Half-open. Default: standard normal, or [0, 2] for integers."
    )
    file: FilePath | None = Field(default=None, description="A .npy file of fixed data.")
    port_axes: tuple[StrictInt, ...] | None = Field(
        default=None, description="The port's layout, such as [0, 3, 1, 2]."
    )
    port_dtype: Dtype | None = Field(default=None, description="The type that the port gets.")
    fixed: bool = Field(default=False, description="The port is meant for this size only.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.file is None and self.shape is None:
            raise ValueError('give `shape = [...]`, or `file = "batch.npy"`.')
        if self.file is not None and self.range is not None:
            raise ValueError("`file` is fixed data, which is never rescaled. Remove `range`.")
        if self.dtype == "bfloat16":
            raise ValueError("NumPy has no bfloat16. Use float32, and cast in forward() or with `port_dtype`.")
        if self.range is not None:
            self._check_range(*self.range)
        if self.port_axes is not None:
            rank = len(self.port_axes if self.shape is None else self.shape)
            if sorted(self.port_axes) != list(range(rank)):
                raise ValueError(f"`port_axes` must hold each of 0 to {rank - 1} once, such as [0, 3, 1, 2].")
        return self

    def _check_range(self, low: float, high: float) -> None:
        if low >= high:
            raise ValueError(f"`range` is half-open, so [{low:g}, {high:g}] holds nothing. Put the lower bound first.")
        if self.dtype.startswith("float"):
            return
        if not (low.is_integer() and high.is_integer()):
            raise ValueError(f"the `range` of {self.dtype} values needs whole numbers.")
        bits = 1 if self.dtype == "bool" else int(self.dtype.rpartition("int")[2])
        least = -(2 ** (bits - 1)) if self.dtype.startswith("int") else 0
        if low < least or high > least + 2**bits:
            raise ValueError(f"`range` goes past what {self.dtype} holds: [{least}, {least + 2**bits}].")


class _SideSettings(_Table):
    """A side that is a training script is run as `python SCRIPT ARGS`, or as `python -m MODULE ARGS`."""

    path: Paths = Field(default=(), description="Source roots, for this side's imports.")
    script: FilePath | None = Field(default=None, description="A training script.")
    module: str | None = Field(
        default=None, pattern=r"^\w+(\.\w+)*$", description="A training script, as for `python -m`."
    )
    args: Annotated[tuple[str, ...], BeforeValidator(_words)] = Field(default=(), description="The script's arguments.")

    @model_validator(mode="after")
    def _one_way_to_run(self) -> Self:
        if self.script and self.module:
            raise ValueError("give `script` or `module`, not both.")
        if self.args and not self.words:
            raise ValueError('`args` are those of a training script. Name it, with `script = "train.py"`.')
        return self

    @property
    def words(self) -> tuple[str, ...]:
        """As they would follow `python`; none if the side is a file of functions."""
        return (self.script, *self.args) if self.script else ("-m", self.module, *self.args) if self.module else ()


class ReferenceSettings(_SideSettings):
    python: FilePath | None = Field(default=None, description="The interpreter that runs the reference.")
    checkpoint: FilePath | None = Field(default=None, description="Restored once the variables exist.")
    depends: Paths = Field(default=(), description="Files that it reads in ways that portproof can't see.")
    framework: Annotated[Literal["tensorflow", "torch"] | None, BeforeValidator(_lowered)] = None


class PortSettings(_SideSettings):
    weights: FilePath | None = Field(default=None, description="Loaded after build(), without running pickled code.")
    inference: bool = Field(default=False, description="Only evaluation mode is compared.")


class TrainSettings(_Table):
    watch: Count | None = Field(
        default=None, ge=8, le=1_000_000, description="How many steps of two scripts are watched."
    )
    steps: Count = Field(default=5, ge=1, le=1000, description="How many first steps are compared.")
    total_steps: Count | None = Field(
        default=None, ge=1, le=100_000_000, description="How far learning rates are compared."
    )


class TimeSettings(_Table):
    steps: Count = Field(ge=1, le=100_000, description="Time steps in one forward pass.")
    reduce: Annotated[Literal["mean", "sum"], BeforeValidator(_lowered)] = "mean"
    axis: Count | None = Field(default=None, description="Where the port stacks time, if it doesn't loop.")


class Accept(_Table):
    cause: Annotated[str, BeforeValidator(_lowered), AfterValidator(lambda cause: cause.replace("_", "-"))]
    at: str = Field(default="*", description="A glob on the port's names.")
    reason: str = Field(min_length=1)
    _where: tuple[Place, ...] = ()

    @property
    def where(self) -> tuple[Place, ...]:
        """Its line, if it was read from a file."""
        return self._where


class Settings(_Table):
    samples: Paths = Field(default=(), description="Globs of the files that preprocess() is tried on.")
    require: Annotated[tuple[Check, ...], BeforeValidator(_listed)] = Field(
        default=(), description="Checks that may not be skipped."
    )
    reference: ReferenceSettings = ReferenceSettings()
    port: PortSettings = PortSettings()
    inputs: dict[str, InputSpec] = {}
    targets: dict[str, InputSpec] = {}
    train: TrainSettings = TrainSettings()
    time: TimeSettings | None = None
    tolerance: dict[Check, Tolerance] = Field(default={}, description="By check, the relative error that is allowed.")
    pairs: dict[str, Annotated[tuple[str, ...], BeforeValidator(_listed)]] = Field(
        default={}, description="From a reference's layer to the port's."
    )
    accept: tuple[Accept, ...] = Field(default=(), description="Known differences: reported, but not failing.")

    @field_validator("accept", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, dict) else value

    @field_validator("inputs", "targets", mode="before")
    @classmethod
    def _named_tables(cls, tables: Any) -> Any:
        if isinstance(tables, dict):
            for name, table in tables.items():
                if not isinstance(table, dict | InputSpec):
                    raise ValueError(f"each one needs a table with its name, such as [inputs.x], around `{name}`.")
                if name in RESERVED_NAMES:
                    raise ValueError(f"`{name}` is a parameter that portproof fills itself. Choose another name.")
        return tables

    @model_validator(mode="after")
    def _scripts_alone(self) -> Self:
        if bool(self.reference.words) != bool(self.port.words):
            raise ValueError("a training script is compared with a training script. Name one for each side.")
        unused = {
            "[inputs]": self.inputs, "[targets]": self.targets, "[time]": self.time, "`samples`": self.samples,
            "`checkpoint`": self.reference.checkpoint, "`weights`": self.port.weights,
            "`inference`": self.port.inference,
        }  # fmt: skip
        for key in (key for key, value in unused.items() if value and self.port.words):
            raise ValueError(f"{key} is for a port that is written as functions. Two scripts have no use for it.")
        return self

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        for name in self.inputs.keys() & self.targets.keys():
            raise ValueError(f"`{name}` is both an input and a target. Rename one of them.")
        return self

    @model_validator(mode="after")
    def _time_is_for_inference(self) -> Self:
        if self.time is not None:
            vars(self)["port"] = self.port.model_copy(update={"inference": True})
        return self
