"""Proxies that behave as what they stand for, and never enter a pickle or a copy."""

from __future__ import annotations

import copy
import inspect
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import wrapt

from timepatch._patching.patches import ABSENT, Patch

if TYPE_CHECKING:

    class _Proxy:
        """What the type checker sees of wrapt's proxy."""

        __wrapped__: Any

        def __init__(self, wrapped: Any) -> None: ...

else:
    _Proxy = wrapt.BaseObjectProxy

# Takes a value just read, the instance that it was read from (if any) and that one's class, and
# returns what the reader gets instead.
WrapValue = Callable[[Any, Any, type], Any]


class Proxy(_Proxy):
    """A pickle or a copy of it is one of the wrapped object."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return reduce_displaced(unwrapped(self)) or (operator.getitem, ((self.__wrapped__,), 0))

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


class _CallableProxy(Proxy):
    """Looks like a callable, but its calls go to a wrapper."""

    def __init__(self, original: Any, wrapper: Callable[..., Any]) -> None:
        super().__init__(original)
        self._self_wrapper = wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_wrapper(*args, **kwargs)


class _IterableCallableProxy(_CallableProxy):
    """A class apart, since a proxy with `__iter__` would make any callable look iterable."""

    def __iter__(self) -> Any:
        return iter(self.__wrapped__)


def callable_proxy(original: Any, wrapper: Callable[..., Any]) -> Any:
    """Looks like `original`; calling it calls `wrapper`."""
    iterable = any(hasattr(original.__class__, name) for name in ("__iter__", "__getitem__"))
    return (_IterableCallableProxy if iterable else _CallableProxy)(original, wrapper)


class ListProxy(Proxy):
    """Looks like a list and changes with it; each item that is read comes through `wrap`."""

    def __init__(self, original: Any, wrap: Callable[[Any], Any]) -> None:
        super().__init__(original)
        self._self_wrap = wrap

    def __iter__(self) -> Iterator[Any]:
        return map(self._self_wrap, self.__wrapped__)

    def __getitem__(self, index: Any) -> Any:
        return self._self_wrap(self.__wrapped__[index])


class IteratorProxy(Proxy):
    """Looks like an iterator; its items come from `advance`."""

    def __init__(self, original: Any, advance: Callable[[], Any]) -> None:
        super().__init__(original)
        self._self_advance = advance

    def __iter__(self) -> IteratorProxy:
        return self

    def __next__(self) -> Any:
        return self._self_advance()


def unwrapped(value: Any) -> Any:
    while issubclass(type(value), Proxy):
        value = value.__wrapped__
    return value


def reduce_displaced(function: Any) -> Any:
    """How to pickle a function whose name leads to our wrapper, which pickle would refuse."""
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    path = getattr(function, "__qualname__", None) or getattr(function, "__name__", None)
    if module is None or not isinstance(path, str):
        return None
    found: Any = module
    for name in path.split("."):
        found = getattr(found, name, None)
    if found is function or inspect.unwrap(found, stop=lambda f: f is function) is not function:
        return None
    return pkgutil.resolve_name, (f"{module.__name__}:{path}",)


class _DescriptorProxy(_Proxy):
    """A descriptor that reads as the original does, and passes each value through `wrap`."""

    def __init__(self, original: Any, wrap: WrapValue) -> None:
        super().__init__(original)
        self._self_wrap = wrap

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        owner = type(instance) if owner is None else owner
        return self._self_wrap(_bind(self.__wrapped__, instance, owner), instance, owner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


class _DataDescriptorProxy(_DescriptorProxy):
    """The same for one that can be assigned to. No proxy of ours is ever stored through it."""

    def __set__(self, instance: Any, value: Any) -> None:
        if type(value) is list:
            value[:] = map(unwrapped, value)
        self.__wrapped__.__set__(instance, unwrapped(value))

    def __delete__(self, instance: Any) -> None:
        self.__wrapped__.__delete__(instance)


class _InheritedAttribute:
    """What a class would find further along the method resolution order of each caller."""

    def __init__(self, cls: type, name: str) -> None:
        self._cls, self._name = cls, name

    def __get__(self, instance: Any, owner: type) -> Any:
        order = owner.__mro__
        for base in order[order.index(self._cls) + 1 :]:
            if self._name in vars(base):
                return _bind(vars(base)[self._name], instance, owner)
        raise _no_attribute(instance, owner, self._name)


class _InstanceAttribute:
    """An entry of the instance's `__dict__`, reached through its class."""

    def __init__(self, name: str, fallback: Any) -> None:
        self._name, self._fallback = name, fallback

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is None:
            return _bind(self._fallback, None, owner)
        entries = getattr(instance, "__dict__", {})
        if self._name in entries:
            return entries[self._name]
        try:
            return _bind(self._fallback, instance, owner)
        except AttributeError:
            if not hasattr(owner, "__getattr__"):
                raise
        return instance.__getattr__(self._name)

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self._name] = value

    def __delete__(self, instance: Any) -> None:
        if vars(instance).pop(self._name, ABSENT) is ABSENT:
            raise _no_attribute(instance, type(instance), self._name)


def is_data_descriptor(value: Any) -> bool:
    return hasattr(type(value), "__set__") or hasattr(type(value), "__delete__")


def wrap_class_attribute(cls: type, name: str, original: Any, wrap: WrapValue) -> Any:
    """A descriptor that wraps each value read from an attribute that `cls` defines or inherits."""
    if original is ABSENT:
        original = _InheritedAttribute(cls, name)
    return (_DataDescriptorProxy if is_data_descriptor(original) else _DescriptorProxy)(
        original, wrap
    )


def wrap_instance_attribute(cls: type, name: str, original: Any, wrap: WrapValue) -> Any:
    """The same for an attribute of its instances. Nothing is stored on them."""
    if not is_data_descriptor(original):
        original = _InstanceAttribute(
            name, _InheritedAttribute(cls, name) if original is ABSENT else original
        )
    return _DataDescriptorProxy(original, wrap)


class ComputedAttribute:
    """A read-only attribute that exists only where `compute(instance, class)` gives a value."""

    def __init__(
        self, cls: type, name: str, original: Any, compute: Callable[..., Any], patch: Patch
    ) -> None:
        self._fallback = _InheritedAttribute(cls, name) if original is ABSENT else original
        self._compute = compute
        self._patch = patch  # keeps it alive, if it is weak

    def __get__(self, instance: Any, owner: type) -> Any:
        value = self._compute(instance, owner)
        return _bind(self._fallback, instance, owner) if value is ABSENT else value


def _bind(value: Any, instance: Any, owner: type) -> Any:
    get = getattr(type(value), "__get__", None)
    return value if get is None else get(value, instance, owner)


def _no_attribute(instance: Any, owner: type, name: str) -> AttributeError:
    kind = "type object {!r}" if instance is None else "{!r} object"
    return AttributeError(f"{kind.format(owner.__name__)} has no attribute {name!r}")
