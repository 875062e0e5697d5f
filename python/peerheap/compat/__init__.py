"""Other libraries' interfaces on top of peerheap."""
