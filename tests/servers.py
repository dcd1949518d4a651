"""Server processes on loopback, which a test may kill and start again."""

import socket
import subprocess
import time


class Server:
    def __init__(self, *command):
        """The port is appended to the command."""
        with socket.create_server(("127.0.0.1", 0)) as holder:
            self.port = holder.getsockname()[1]
        self.url, self.command = f"http://127.0.0.1:{self.port}", [*command, str(self.port)]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()

    def start(self):
        self.process = subprocess.Popen(self.command)
        while not self.is_listening():
            assert self.process.poll() is None
            time.sleep(0.05)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
