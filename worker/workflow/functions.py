"""How a user's function is called, worked out once from its signature."""

import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from worker.errors import InvalidWorkflow


@dataclass(frozen=True, slots=True)
class Function:
    call: Callable[..., Any]
    is_async: bool
    takes_context: bool
    parameters: tuple[str, ...]

    @classmethod
    def of(cls, call: Callable[..., Any], what: str, takes: tuple[str, ...]) -> "Function":
        if inspect.isgeneratorfunction(call) or inspect.isasyncgenfunction(call):
            raise InvalidWorkflow(f"{what} is a generator, so calling it would run none of its code")
        signature = inspect.signature(call)
        takes_context = "ctx" in signature.parameters
        try:
            signature.bind(*takes, **({"ctx": None} if takes_context else {}))
        except TypeError:
            wanted = ", ".join(takes)
            raise InvalidWorkflow(f"{what} must take ({wanted}) or ({wanted}, ctx), not {signature}") from None
        is_async = inspect.iscoroutinefunction(call) or inspect.iscoroutinefunction(type(call).__call__)
        return cls(call, is_async, takes_context, tuple(signature.parameters))

    def payload_type(self, what: str) -> Any:
        """The annotation of the second parameter. The others are left alone: they may exist for type checkers only."""
        name = self.parameters[1]
        annotation = inspect.signature(self.call).parameters[name].annotation
        if annotation is inspect.Parameter.empty:
            return Any

        def holder() -> None: ...

        holder.__annotations__ = {name: annotation}
        try:
            namespace = getattr(inspect.unwrap(getattr(self.call, "func", self.call)), "__globals__", {})
            return typing.get_type_hints(holder, namespace, include_extras=True)[name]
        except NameError as error:
            raise InvalidWorkflow(f"the payload type of {what} must be defined at module level: {error}") from None
