"""Makes live objects from a tree that `writing` gave. It numbers them in the same order."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from inspect import getattr_static
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import paddle

from resumer.checkpoint.values import Tag
from resumer.state.walk import atoms, columns
from resumer.state.walk.atoms import UnreadableError, UnsavableError
from resumer.state.walk.baseline import Baseline, Node, Step, shown
from resumer.state.walk.kinds import Kind
from resumer.state.walk.scope import OBJECT_ARRAY, for_rebuilding, kind_of_class
from resumer.state.walk.writing import MAPPINGS, SEQUENCES


class Reader:
    """`homes` are the paths, by number, of objects that are filled in place, where the baseline has one that fits."""

    def __init__(self, baseline: Baseline, homes: Mapping[int, list[Any]] | None = None) -> None:
        self._baseline, self._homes = baseline, homes or {}
        self._objects: dict[int, Any] = {}
        self._classes: dict[str, type] = {}
        self._next = 0

    def read(self, make: Callable[[], Any], first: int) -> Any:
        """What `make` builds with the calls below, from a tree whose first object has that number."""
        self._next = first
        try:
            return make()
        except UnsavableError as error:
            raise UnreadableError(f"it {error}") from None

    def number(self, value: Any) -> Any:
        self._objects[self._next] = value
        self._next += 1
        return value

    def numbered(self, number: int) -> Any:
        if number not in self._objects:
            raise UnreadableError("it is shared with a value that did not come back")
        return self._objects[number]

    def class_and_kind(self, name: str) -> tuple[Any, Kind]:
        if name not in self._classes:
            self._classes[name] = atoms.find_class(name)
        cls: Any = self._classes[name]
        return cls, for_rebuilding(kind_of_class(cls), cls)

    def step(self, tree: list[Any]) -> Step:
        return Step(tree[0], self.value(tree[1]))

    def path(self, tree: list[Any]) -> list[Any]:
        return [tree[0], *map(self.step, tree[1:])]

    def _node(self, tree: list[Any]) -> Node:
        if node := self._baseline.find(path := self.path(tree)):
            return node
        raise UnreadableError(f"it refers to {shown(path)}, which the program no longer has")

    def _home(self, like: Any) -> Any:
        node = self._baseline.find(self.path(self._homes[self._next])) if self._next in self._homes else None
        return node.value if node and type(node.value) is type(like) else None

    def value(self, tree: Any) -> Any:
        cls = type(tree)
        if cls is Tag:
            return self._tagged(tree)
        if cls in (tuple, frozenset):
            return cls(map(self.value, tree))
        if cls is np.ndarray or cls is paddle.Tensor:
            home = self._home(tree)
            return self.number(home if home is not None and self._baseline.scope.kind(home).put(home, tree) else tree)
        if cls not in (*SEQUENCES, *MAPPINGS):
            return tree
        kind, home = kind_of_class(cls), self._home(tree)  # type: ignore[arg-type]
        is_alike = home is not None and (cls not in (deque, defaultdict) or kind.form(home) == kind.form(tree))
        made = self.number(home if is_alike else kind.blank(cls, kind.form(tree)))
        kind.fill(made, list(map(self.value, kind.items(tree) or [])))
        return made

    def _tagged(self, tag: Tag) -> Any:
        first, *rest = tag.parts
        readers: dict[str, Callable[[], Any]] = {
            "atom": lambda: atoms.from_spelling(tag),
            "enum": lambda: atoms.from_spelling(tag),
            "same": lambda: self.numbered(first),
            "built": lambda: self._node(first).value,
            "placeholder": lambda: paddle.nn.Layer().create_variable(dtype=self.value(first)),
            "method": lambda: _method(self.value(first), *rest),
            "int of": lambda: id(self.value(first)),
            "str of": lambda: self.value(first).name,
            "form of": lambda: (node := self._node(first)).kind.form(node.value),
            "view": lambda: self.number(self._view(self._node(first).value, *rest)),
            "fixed": lambda: self._fixed(first, *rest),
            "object": lambda: self._object(first, *rest),
            "graph": lambda: self._graph(first, *rest),
        }
        return readers[tag.name]()

    def _view(self, base: Any, dtype: Any, shape: Any, offset: int, strides: Any) -> Any:
        try:
            return np.ndarray(shape, _without_objects(self.value(dtype)), base, offset, strides)
        except (TypeError, ValueError):
            raise UnreadableError("it is a view of an array that has another shape now") from None

    def _fixed(self, name: str, items: Any, attributes: Mapping[str, Any]) -> Any:
        cls, kind = self.class_and_kind(name)
        members = self.items(items)
        if len(members) != len(getattr(cls, "_fields", members)):
            raise UnreadableError(f"{cls.__name__} has other fields now")
        return self._filled(kind.blank(cls, members), kind, attributes, None, None)

    def _object(self, name: str, form: Any, *body: Any) -> Any:
        cls, kind = self.class_and_kind(name)
        form = self.value(form)
        kind = OBJECT_ARRAY if cls is np.ndarray and form[0].hasobject else kind
        made = kind.blank(cls, form)
        home = self._home(made)
        is_alike = home is not None and not kind.is_bulk and kind.form(home) == form
        made = self.number(home if is_alike else made)
        return self._filled(made, kind, *body) if body else made

    def _graph(self, tree: Any, bodies: list[list[Any]], read: Callable[[Any], Any] | None = None) -> Any:
        made = (read or self.value)(tree)
        for number, *body in bodies:
            value = self.numbered(number)
            self._filled(value, for_rebuilding(self._baseline.scope.kind(value), type(value)), *body)
        return made

    def _filled(self, made: Any, kind: Kind, attributes: Mapping[str, Any], items: Any, content: Any) -> Any:
        for name, tree in attributes.items():
            kind.assign(made, name, self.value(tree))
        if kind.has_content:
            content = self.content(content, kind.is_bulk)
        if items is not None:
            kind.fill(made, self.items(items))
        if kind.has_content:
            kind.put(made, content)
        return made

    def content(self, tree: Any, is_bulk: bool) -> Any:
        if not is_bulk:
            return self.value(tree)
        if type(tree) is not Tag:
            return tree
        dtype, shape, data = tree.parts
        return np.ndarray(shape, _without_objects(self.value(dtype)), data)

    def items(self, tree: Any, before: list[Any] | None = None) -> list[Any]:
        if type(tree) is not Tag:
            return list(map(self.value, tree))
        if tree.name == "graph":
            return self._graph(*tree.parts, read=lambda inner: self.items(inner, before))  # type: ignore[misc]
        if tree.name == "columns":
            return columns.read(self, tree.parts[0])
        places, new = tree.parts[0], iter(self.items(tree.parts[1]))
        if before is None or places.max(initial=-1) >= len(before):
            raise UnreadableError("it is built with fewer items now")
        return [next(new) if place < 0 else before[place] for place in places.tolist()]


def _method(owner: Any, name: str) -> MethodType:
    if type(function := getattr_static(type(owner), name, None)) is not FunctionType:
        raise UnreadableError(f"{type(owner).__name__} has no method {name} now")
    return MethodType(function, owner)


def _without_objects(dtype: np.dtype) -> np.dtype:
    if dtype.hasobject:  # its bytes would be taken for addresses
        raise UnreadableError("it is an array of objects")
    return dtype
