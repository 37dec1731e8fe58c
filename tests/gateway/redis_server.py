import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import redis

from tests.gateway.harness import free_port

FETCHED = Path(__file__).parents[2] / ".tools/redis/bin"


def find_redis():
    return shutil.which("redis-server") or shutil.which("redis-server", path=FETCHED)


class RedisServer:
    def __init__(self, folder, arguments=(), config="", port_flag="--port"):
        self.folder = folder
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._arguments = ["--port", "0", port_flag, str(self.port), *map(str, arguments)]
        folder.mkdir(parents=True)
        (folder / "redis.conf").write_text(f'bind 127.0.0.1\nsave ""\n{config}\n')

    def start(self):
        self._process = subprocess.Popen(
            [find_redis(), "redis.conf", *self._arguments], cwd=self.folder, stdout=subprocess.DEVNULL
        )
        deadline = time.monotonic() + 30
        while True:
            try:
                socket.create_connection(("127.0.0.1", self.port)).close()
                return
            except ConnectionRefusedError:
                assert self._process.poll() is None and time.monotonic() < deadline, "Redis did not start"
                time.sleep(0.02)

    def client(self, **options):
        return redis.Redis("127.0.0.1", self.port, **options)

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.wait()
