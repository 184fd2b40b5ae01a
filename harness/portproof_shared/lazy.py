"""Arrays by name that are made when they are looked up, so that a large model is never held once more."""

from typing import Callable, Iterable, Iterator, Mapping, TypeVar

Value = TypeVar("Value")


class Lazy(Mapping[str, Value]):
    def __init__(self, names: Iterable[str], make: Callable[[str], Value]) -> None:
        self._names, self._make = dict.fromkeys(names), make

    def __getitem__(self, name: str) -> Value:
        if name not in self._names:
            raise KeyError(name)
        return self._make(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
