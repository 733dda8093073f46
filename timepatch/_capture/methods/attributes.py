"""One patched attribute, shared by everything that one recorder times there."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling

from timepatch._capture.methods.wrappers import NOBODY, Receivers
from timepatch._patching import proxies
from timepatch._patching.functions import FunctionPatch, can_redirect
from timepatch._patching.identity import IdentityMap, Reference, reference
from timepatch._patching.lookup import Place, stored_attribute
from timepatch._patching.patches import ABSENT, Patch
from timepatch._patching.recursion import call_counted

Function = Callable[..., Any]
Wrap = Callable[[Function, Receivers], Function]


class TimedAttribute:
    """Patches one place for as long as any object's calls are timed there.

    Only the wrapper in that place refers to it strongly, so it never keeps a class or a function
    alive. `wrap(original, receivers)` makes the wrapper.
    """

    def __init__(self, place: Place, wrap: Wrap) -> None:
        self.place, self.receivers = place, Receivers()
        self._wrap = wrap
        self._patch: Patch | None = None

    def set(self, target: Any, site: int, stage: str, *, as_class: bool) -> None:
        if self._patch is None or not self._patch.active:
            self._patch = self._new_patch().apply()
        if not self.place.is_class:
            self.receivers.everyone = site
        elif as_class:
            if target is not self.place.owner:  # a subclass may die before the patched class does
                self.receivers.classes = weakref.WeakKeyDictionary(self.receivers.classes)  # type: ignore[assignment]
            self.receivers.classes[target] = site
            self._update_everyone()
        else:
            self.receivers.instances[target] = site

    def clear(self, target: Any, *, as_class: bool) -> None:
        if as_class:
            self.receivers.classes.pop(target, None)
        else:
            self.receivers.instances.discard(target)
        self._update_everyone()
        if not self.receivers:
            self.unpatch()

    def unpatch(self) -> None:
        if self._patch is not None and self._patch.active:
            self._patch.undo()

    def rest(self, *, lift: bool) -> None:
        """Time no call until `wake`. With `lift`, the wrapper is taken away meanwhile."""
        self.receivers.resting = True
        if lift and self._patch is not None:
            self._patch.rest()

    def wake(self) -> None:
        self.receivers.resting = False
        if self._patch is not None:
            self._patch.wake()

    def _update_everyone(self) -> None:
        classes = self.receivers.classes
        covers_all = list(classes) == [self.place.owner]
        self.receivers.everyone = classes[self.place.owner] if covers_all else NOBODY

    def _new_patch(self) -> Patch:
        owner, name, _ = self.place
        if self.place.is_function:
            return FunctionPatch(owner, lambda copy: self._wrap(copy, self.receivers), weak=True)
        if self.place.is_class:
            return Patch(owner, name, self._wrap_attribute, weak=True)
        return Patch(owner, name, self._wrap_namespace_entry)

    def _wrap_namespace_entry(self, original: Any) -> Any:
        if original is ABSENT:  # served by the module's own `__getattr__`
            original = getattr(self.place.owner, self.place.name)
        return proxies.callable_proxy(original, self._wrap(original, self.receivers))

    def _wrap_attribute(self, original: Any) -> Any:
        cls, name, on_instances = self.place
        if on_instances:
            return proxies.wrap_instance_attribute(cls, name, original, self._wrap_value)
        if type(original) is FunctionType:
            return self._wrap_function(original)
        if isinstance(original, property) and original.fget is not None:
            return original.getter(self._wrap_function(original.fget))
        if isinstance(original, functools.cached_property):
            replacement = copy.copy(original)
            replacement.func = self._wrap_function(original.func)
            return replacement
        return proxies.wrap_class_attribute(cls, name, original, self._wrap_value)

    def _wrap_function(self, original: Function) -> Function:
        wrapper: Any = functools.wraps(original)(self._wrap(original, self.receivers))
        # `getfullargspec` and its users do not follow `__wrapped__`.
        with contextlib.suppress(TypeError, ValueError, NameError):
            wrapper.__signature__ = inspect.signature(original)
        wrapper.__defaults__ = getattr(original, "__defaults__", None)
        wrapper.__kwdefaults__ = getattr(original, "__kwdefaults__", None)
        wrapper._timepatch_attribute = self  # keeps the weak patch alive
        return wrapper  # type: ignore[no-any-return]

    def _wrap_value(self, value: Any, instance: Any, cls: type) -> Any:
        if is_dynamo_compiling() or not callable(value) or isinstance(value, type):
            return value
        if self.receivers.resting or self.receivers.site(instance, cls) == NOBODY:
            return value

        def call(*args: Any, **kwargs: Any) -> Any:
            site = self.receivers.site(instance, cls)  # asked again: the proxy may be kept
            if site == NOBODY:
                return value(*args, **kwargs)
            return call_counted(self._wrap(value, Receivers(site)), *args, **kwargs)

        return proxies.callable_proxy(value, call)


class TimedItems(TimedAttribute):
    """An attribute with transforms that can't be patched: `np.array`, a partial, a bound method.

    An item's site is the first one's, plus its position among such items when timing began.
    """

    def __init__(self, place: Place, wrap: Wrap) -> None:
        super().__init__(place, wrap)
        self._items: IdentityMap[list[Reference]] = IdentityMap()

    def set(self, target: Any, site: int, stage: str, *, as_class: bool) -> None:
        self._items[target] = list(map(reference, unpatchable_items(target, self.place.name)))
        super().set(target, site, stage, as_class=as_class)

    def _wrap_value(self, value: Any, instance: Any, cls: type) -> Any:
        first = NOBODY if is_dynamo_compiling() else self.receivers.site(instance, cls)
        if first == NOBODY or self.receivers.resting:
            return value

        def wrap_item(item: Any) -> Any:
            for position, known in enumerate(self._items.get(instance) or ()):
                if item is not None and known() is proxies.unwrapped(item):
                    wrapper = self._wrap(item, Receivers(first + position))
                    return proxies.callable_proxy(item, wrapper)
            return item

        is_list = isinstance(value, (list, tuple))
        return proxies.ListProxy(value, wrap_item) if is_list else wrap_item(value)


def has_own_patch(transform: Any) -> bool:
    """Whether calls of this very object can be seen without help from whoever holds it."""
    call = stored_attribute(type(transform), "__call__")
    return can_redirect(transform) or isinstance(call, FunctionType)


def unpatchable_items(holder: Any, attribute: str) -> list[Any]:
    held = proxies.unwrapped(getattr(holder, attribute))
    items = held if isinstance(held, (list, tuple)) else [held]
    return [item for item in items if callable(item) and not has_own_patch(item)]
