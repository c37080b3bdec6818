"""A client that sends whatever messages a test likes."""

import socket
import struct
from contextlib import closing, contextmanager

from programs import TOKEN
from pygwire import messages as pg
from scramp import ScramClient


class Raw:
    def __init__(self, server):
        self.socket = socket.create_connection(("127.0.0.1", server.pg_port), timeout=30)
        self.file = self.socket.makefile("rb")

    def close(self):
        self.file.close()
        self.socket.close()

    def send(self, *messages):
        self.socket.sendall(b"".join(one if isinstance(one, bytes) else one.to_wire() for one in messages))

    def receive(self):
        """A message's letter and body, or None once the server has hung up."""
        if len(head := self.file.read(5)) < 5:
            return None
        return head[:1].decode(), self.file.read(struct.unpack("!I", head[1:])[0] - 4)

    def until_ready(self):
        found = []
        while (message := self.receive()) and message[0] != "Z":
            found.append(message)
        return [*found, message] if message else found

    def letters(self, *messages):
        self.send(*messages)
        return "".join(letter for letter, _ in self.until_ready())

    def sign_in(self):
        scram = ScramClient(["SCRAM-SHA-256"], "me", TOKEN)
        self.send(pg.StartupMessage(params={"user": "me"}))
        self.receive()
        self.send(pg.SASLInitialResponse("SCRAM-SHA-256", scram.get_client_first().encode()))
        scram.set_server_first(self.receive()[1][4:].decode())
        self.send(pg.SASLResponse(scram.get_client_final().encode()))
        scram.set_server_final(self.receive()[1][4:].decode())
        self.key = dict(self.until_ready())["K"]


@contextmanager
def raw(server, signed_in=True):
    with closing(Raw(server)) as client:
        if signed_in:
            client.sign_in()
        yield client
