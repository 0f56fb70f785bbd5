"""Refuses assignments that would have no effect, such as `stream.seed = 1`."""

from typing import Any, ClassVar

from streamtse.errors import ReadOnlyError


class CheckedAttributes:
    """A public attribute may be assigned only if its property has a setter."""

    _how_to_change: ClassVar[str]

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name.startswith("_") or self._is_settable(name)):
            raise ReadOnlyError(
                f"{type(self).__name__}.{name} cannot be set. {self._how_to_change}"
            )
        super().__setattr__(name, value)

    def _is_settable(self, name: str) -> bool:
        declared = getattr(type(self), name, None)
        if isinstance(declared, property):
            return declared.fset is not None
        # A test may replace a method, and a user's subclass may have attributes of its own.
        return callable(declared) or CheckedAttributes not in type(self).__bases__
