"""Checking that a user's stage defines what will be called, and nothing that only looks like it."""

from __future__ import annotations

import difflib
import functools

_METHODS = ("select", "transform", "measure", "arrange", "copies", "slide", "store")
_DECLARATIONS = ("columns_read", "columns_written", "thread_safe", "steerable")
_PARTNERS = {
    "measure": ("arrange", "copies"),
    "arrange": ("measure",),
    "copies": ("measure",),
    "store": ("transform",),
}
_ALIKE = 0.85  # `difflib`'s ratio, from which a name is taken for a misspelt one


def require_methods(stage: object, base: type) -> None:
    """Raise if a stage has a method that would never be called, or has none but the base's."""
    kind: type = type(stage)
    if problem := _problem_of(kind, base):
        raise TypeError(f"{stage} {problem}.")


@functools.lru_cache(256)
def _problem_of(kind: type, base: type) -> str | None:
    own = [name for each in kind.__mro__ if each not in base.__mro__ for name in vars(each)]
    defined = [name for name in _METHODS if name in own]
    if not defined:
        return "does nothing: define transform, select, slide, or measure with arrange or copies"
    for method, partners in _PARTNERS.items():
        if method in defined and not any(partner in defined for partner in partners):
            return (
                f"defines {method}, so it needs {' or '.join(partners)} too. If {method} is only a "
                "helper, give it another name"
            )
    if "arrange" in defined and "copies" in defined:
        return "defines both arrange and copies. Make two stages of it"
    return _slip_among(own)


def _slip_among(own: list[str]) -> str | None:
    """What to say if one of a class's names is nearly one of the protocol's."""
    unused = [name for name in (*_METHODS, *_DECLARATIONS) if name not in own]
    for name in own:
        for meant in difflib.get_close_matches(name, unused, 1, _ALIKE):
            is_derived = meant in name and meant in _METHODS  # such as `_select`, or `selected`
            if not is_derived:
                return f"defines {name}, which looks like a slip for {meant}"
    return None
