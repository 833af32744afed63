"""Two hosts on one machine: network namespaces with a veth pair between them.

They lie inside a user and a process namespace, so they need no root and leave nothing.
"""

import os
import subprocess
import sys

from running import run

ADDRESSES = ["10.77.0.1", "10.77.0.2"]


def start_apart():
    """Starts the calling script again, inside those."""
    if os.getpid() != 1:
        apart = ["--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
        os.execvp("unshare", ["unshare", *apart, sys.executable, *sys.argv])
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    os.environ |= {"OMP_NUM_THREADS": "1", "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}


def make_hosts():
    """Returns, for each, the words that run a command there."""
    other = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec sleep inf"], stdout=-1)
    other.stdout.readline()
    hosts = [[], ["nsenter", "--net", "--target", other.pid]]
    run("ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", other.pid)
    for host, address in zip(hosts, ADDRESSES, strict=True):
        run(*host, "ip", "address", "add", f"{address}/24", "dev", "wire")
        for link in ["lo", "wire"]:
            run(*host, "ip", "link", "set", link, "up")
    return hosts
