"""Starting MPI ranks that talk only within this machine."""

import shutil
import sysconfig

MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts"))
ENVIRONMENT = {"MPIR_CVAR_CH4_NETMOD": "ucx", "UCX_TLS": "self,sm", "UCX_NET_DEVICES": "lo"}


def mpiexec(ranks):
    """What goes before a command. With one rank, nothing."""
    if ranks == 1:
        return []
    variables = [word for pair in ENVIRONMENT.items() for word in ("-genv", *pair)]
    local = ["-launcher", "fork", "-iface", "lo", "-localhost", "127.0.0.1", "-hosts", "127.0.0.1"]
    return [MPIEXEC, *local, *variables, "-n", str(ranks)]
