"""The package's exceptions."""


class MMError(Exception):
    """Base class of every error that this package raises on purpose."""


class InputError(MMError, ValueError):
    """The input is malformed."""


class UnsupportedError(MMError, RuntimeError):
    """The input is valid, but cannot be served exactly as asked."""


class PatchError(MMError, RuntimeError):
    """A patch cannot be applied: its target is missing, or it conflicts with one that is active."""
