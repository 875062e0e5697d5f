"""The `peerheap` command, which is a program of its own inside the package."""

import os
import signal
import sys
from pathlib import Path

from peerheap import _core


def main() -> None:
    # Python ignores these two, and the ranks would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(Path(_core.__file__).parent / "bin" / "peerheap", ["peerheap", *sys.argv[1:]])


if __name__ == "__main__":
    main()
