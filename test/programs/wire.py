"""wire.py BACKEND...: trains on two hosts of four ranks, and prints the bytes that have crossed."""

import os
import subprocess
import sys
from pathlib import Path

from namespaces import ADDRESSES, make_hosts, start_apart
from running import outcomes

RANKS = 8


def bytes_on_the_wire():
    (line,) = (each for each in Path("/proc/net/dev").read_text().splitlines() if "wire:" in each)
    counts = line.split(":")[1].split()
    return int(counts[0]) + int(counts[8])


def main():
    start_apart()
    hosts = make_hosts()
    for port, backend in enumerate(sys.argv[1:], start=29500):
        job = {"WORLD_SIZE": RANKS, "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": port}
        before, ranks = bytes_on_the_wire(), []
        for rank in range(RANKS):
            own = job | {"RANK": rank, "LOCAL_WORLD_SIZE": 4, "FSDP_BACKEND": backend}
            command = map(str, [*hosts[rank // 4], "probe", "wide"])
            variables = os.environ | {name: str(value) for name, value in own.items()}
            ranks.append(subprocess.Popen(command, env=variables, stdout=-1, text=True))
        results = outcomes(ranks)
        assert all(status == 0 for status, _ in results), results
        print(bytes_on_the_wire() - before, results[0][1].split()[-1])


if __name__ == "__main__":
    main()
