"""Starts a Python command on two replicas: launch.py MODE ARGUMENT...

Horovod's rendezvous and TensorFlow's servers listen on every interface, so this first moves into a network namespace
that has loopback alone, where the system allows one.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

_SET_FLAGS, _UP_AND_RUNNING = 0x8914, 0x41


def isolate():
    if os.environ.pop("IN_NAMESPACE", None):
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP_AND_RUNNING))
    elif subprocess.run("unshare -rn true", shell=True, capture_output=True).returncode == 0:
        os.execvpe("unshare", ["unshare", "-rn", sys.executable, *sys.argv], os.environ | {"IN_NAMESPACE": "1"})


def free_addresses():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in (first, second)]


def main(mode, *arguments):
    isolate()
    command = [sys.executable, *arguments]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    if mode == "horovod":
        horovodrun = Path(sys.executable).with_name("horovodrun")
        options = ["-np", "2", "-H", "127.0.0.1:2", "--gloo", "--network-interface", "lo", "--start-timeout", "300"]
        return subprocess.call([horovodrun, *options, *command], env=environment)
    if mode == "mirrored":
        return subprocess.call(command, env=environment | {"ZOO_CPU_REPLICAS": "2"})
    cluster = {"worker": free_addresses()}
    configs = (json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in (0, 1))
    workers = [subprocess.Popen(command, env=environment | {"TF_CONFIG": config}) for config in configs]
    return max([abs(worker.wait()) for worker in workers])


sys.exit(main(*sys.argv[1:]))
