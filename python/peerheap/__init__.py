"""Symmetric memory and stream-ordered peer communication for GPUs.

Start with `init`. `peerheap.torch`, `.pipeline` and `.triton` are imported separately, since they import PyTorch.
"""

from peerheap import _core
from peerheap._buffer import Buffer
from peerheap._communicator import Communicator
from peerheap._errors import Error, InvalidArgument, Mismatch, OutOfMemory, PeerLost, Timeout
from peerheap._experts import Experts, Routed
from peerheap._halo import Halo
from peerheap._join import init, init_threads
from peerheap._messages import Recv, Request, Send
from peerheap._peer_access import enable_peer_access

__version__: str = _core.version()

__all__ = [
    "Buffer",
    "Communicator",
    "Error",
    "Experts",
    "Halo",
    "InvalidArgument",
    "Mismatch",
    "OutOfMemory",
    "PeerLost",
    "Recv",
    "Request",
    "Routed",
    "Send",
    "Timeout",
    "enable_peer_access",
    "init",
    "init_threads",
]
