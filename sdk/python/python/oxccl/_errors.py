"""The exceptions. The extension module raises them by name."""


class Error(RuntimeError):
    """A call failed. The text says what happened, where, and what to try."""

    rank: int | None = None
    """The rank of the communicator that is at fault, where one is known."""


class InvalidArgumentError(Error, ValueError):
    """The call was rejected before it started. The communicator is still usable."""


class StartupError(Error):
    """The job could not be formed."""


class PluginError(Error):
    """A plugin is missing, or failed."""


class DeviceError(Error):
    """A GPU or its driver failed, or is out of memory."""


class MismatchError(Error):
    """Two ranks made different calls."""


class PeerGoneError(Error):
    """A rank died, or left while other ranks were waiting for it."""


class LeftOutError(Error):
    """The other ranks continue without this rank."""


class DeadlineError(Error):
    """Start-up or a call did not finish within `OXCCL_TIMEOUT`."""


class TransportError(Error):
    """The link between two ranks failed, or could not be made."""


class AbortedError(Error):
    """A rank aborted the communicator."""
