"""The `oxccl` script of the manylinux wheel.

The command itself stays in the package, because it finds the plugins relative to its own file.
"""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from .prefix import directory


def main() -> NoReturn:
    """Replaces this process with the command, and undoes what the interpreter's start changed."""
    # Python ignores these signals, and the command and its ranks would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # In the C locale, Python adds LC_CTYPE to `os.environ`. This file has the original variables.
    original = Path("/proc/self/environ").read_bytes()
    entries = (entry.partition(b"=") for entry in original.split(b"\0"))
    environment = {name: value for name, _, value in entries if name}
    try:
        os.execve(directory() / "bin/oxccl", sys.argv, environment)
    except OSError as error:
        sys.exit(f"oxccl: {error}")
