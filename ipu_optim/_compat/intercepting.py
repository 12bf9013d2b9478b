"""Stepping into methods of classes that we do not own, and whose instances users make themselves."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

Handler = Callable[..., Any]

_chains: dict[tuple[Any, str], list[Handler]] = {}


def intercept(owner: Any, name: str, handler: Handler, *, replaces: bool = False) -> None:
    """Send the calls of a method, or of a module's function, to `handler(proceed, *args, **kwargs)`.

    A handler that `replaces` the method may not proceed. It runs last, so that the others see every call.
    """
    if (owner, name) not in _chains:
        _chains[owner, name] = []
        member = getattr(owner, name) if inspect.ismodule(owner) else inspect.getattr_static(owner, name)
        if isinstance(member, classmethod):
            setattr(owner, name, classmethod(_through(_chains[owner, name], member.__func__)))
        else:
            setattr(owner, name, _through(_chains[owner, name], member))
    chain = _chains[owner, name]
    chain.insert(0 if replaces else len(chain), handler)


def _through(chain: list[Handler], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        proceed = method
        for handler in chain:
            proceed = functools.partial(handler, proceed)
        return proceed(*args, **kwargs)

    if method.__name__ == "__init__":  # Keras asks getfullargspec, which does not look through a wrapper.
        call.__signature__ = inspect.signature(method)  # type: ignore[attr-defined]
    return call
