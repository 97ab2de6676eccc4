"""The package's exceptions. Each message names the cause and a remedy."""


class MMError(Exception):
    """Base class of every error that this package raises on purpose."""


class InputError(MMError, ValueError):
    """An argument or a batch is malformed: a wrong shape, type or value, or ranks that disagree."""


class UnsupportedError(MMError, RuntimeError):
    """The input is valid, but this package cannot compute it exactly as asked, or cannot on this machine."""


class PatchError(MMError, RuntimeError):
    """A patch cannot be applied: its target is missing, or it conflicts with one that is active."""
