"""Finds the command, libnccl.so.2 and nccl.h in the manylinux wheel.

`python -m oxccl.prefix` prints the directory that holds `bin`, `lib` and `include`.
"""

import sys
from pathlib import Path


def directory() -> Path:
    """The directory that holds `bin/oxccl`, `lib/libnccl.so.2` and `include/nccl.h`.

    Raises `FileNotFoundError` if pip built the package from source, which leaves those out.
    """
    package = Path(__file__).parent
    if not (package / "lib/libnccl.so.2").exists():
        raise FileNotFoundError(
            f"{package} has no lib/libnccl.so.2. A build from source leaves it out: "
            "install the wheel that `cargo xtask wheel` writes"
        )
    return package


if __name__ == "__main__":
    try:
        print(directory())
    except FileNotFoundError as error:
        sys.exit(f"oxccl: {error}")
