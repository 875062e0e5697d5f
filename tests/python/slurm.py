"""A Slurm cluster of this one machine, on loopback."""

import contextlib
import getpass
import shutil
import socket
import subprocess
import time

import pytest

from programs import free_port, run

SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@contextlib.contextmanager
def cluster(folder):
    """Gives the words that go before Slurm's commands."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "srun"))):
        pytest.skip("Slurm is not installed")
    host, ports = socket.gethostname().partition(".")[0], (free_port(), free_port())
    (folder / "slurm.conf").write_text(SETTINGS.format(host=host, ports=ports, user=getpass.getuser(), folder=folder))
    prefix = ("env", f"SLURM_CONF={folder}/slurm.conf")
    with contextlib.ExitStack() as stack, (folder / "log").open("w") as log:
        for name in ("slurmctld", "slurmd"):
            daemon = stack.enter_context(subprocess.Popen([*prefix, name, "-D"], stdout=log, stderr=log))
            stack.callback(daemon.terminate)
        deadline = time.monotonic() + 60
        while run(*prefix, "sinfo", "--noheader", "--format=%T")[1] != "idle\n":
            assert time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.2)
        yield prefix
