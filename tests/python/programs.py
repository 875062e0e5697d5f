"""Whole programs, as a user would start them."""

import socket
import subprocess
import sys
import textwrap

PRELUDE = """
import gc, os, signal, sys, threading, time
import numpy as np
import peerheap

def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""

# For a program that uses torch.distributed.
START = """
        import torch, torch.distributed as dist, peerheap.torch
        from datetime import timedelta
        rank = int(os.environ["RANK"])
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(*command, timeout=280, **options):
    outcome = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=timeout, **options
    )
    return outcome.returncode, outcome.stdout


def launch(size, program, *options, **environment):
    """The exit status and the output of `size` ranks."""
    code = PRELUDE + textwrap.dedent(program)
    settings = [f"{name}={value}" for name, value in environment.items()]
    return run(
        "env",
        *settings,
        sys.executable,
        "-m",
        "peerheap",
        "launch",
        "-n",
        str(size),
        *options,
        "--",
        sys.executable,
        "-c",
        code,
    )


def lines_of(size, program, *options, **environment):
    """The sorted output of a program that must succeed."""
    status, output = launch(size, program, *options, **environment)
    assert status == 0, output
    return sorted(output.splitlines())


def said(lines):
    return [line for line in lines if line.startswith("has ")]
