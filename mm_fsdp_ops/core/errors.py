"""The package's exceptions. Each message names the cause and a remedy."""


class MMError(Exception):
    """Base class of every error that this package raises on purpose. Its message names a cause and a remedy."""


class InputError(MMError, ValueError):
    """A `ValueError`: an argument or a batch has a wrong shape, type or value, or the ranks disagree."""


class UnsupportedError(MMError, RuntimeError):
    """A `RuntimeError`: the input is valid, but cannot be computed exactly as asked, or not on this machine."""


class PatchError(MMError, RuntimeError):
    """A `RuntimeError`: a patch's target is missing, or the patch conflicts with an active one."""
