"""Compiles peerheap's back ends for the installed PyTorch, into the package, so that no later run needs a compiler."""

import argparse
from concurrent.futures import ThreadPoolExecutor

from peerheap import Error
from peerheap.torch import _compile


def main() -> None:
    argparse.ArgumentParser("python -m peerheap.torch", description=__doc__).parse_args()
    with ThreadPoolExecutor() as pool:
        builds = [pool.submit(it.build, _compile.AHEAD_OF_TIME) for it in (_compile.BACKEND, _compile.SYMMETRIC_MEMORY)]
    try:
        for build in builds:
            print(build.result())
    except Error as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
