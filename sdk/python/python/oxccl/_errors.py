"""The exceptions. The extension module raises them by name."""


class Error(RuntimeError):
    """A call failed. The text says what happened, where, and what to try."""

    rank: int | None = None
    """The rank of the communicator that is at fault, where one is known."""


class InvalidArgumentError(Error, ValueError):
    """The call was refused before it began. The communicator is as it was."""


class StartupError(Error):
    """The job could not be formed."""


class PluginError(Error):
    """A plugin is missing, or failed."""


class DeviceError(Error):
    """A GPU or its driver failed, or is out of memory."""


class MismatchError(Error):
    """Two ranks made different calls."""


class PeerGoneError(Error):
    """A rank died, or left while it was waited for."""


class LeftOutError(Error):
    """The other ranks carry on without this one."""


class DeadlineError(Error):
    """Start-up or a call did not finish within `OXCCL_TIMEOUT`."""


class TransportError(Error):
    """Two ranks could not be linked."""


class AbortedError(Error):
    """A rank aborted the communicator."""
