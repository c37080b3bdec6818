"""A loopback proxy in front of the S3 server, which records requests and can drop a connection part-way."""

import http.client
import socket
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Proxy(ThreadingHTTPServer):
    """`drops` is given each request's method and path. If it is true, only half of the body gets through."""

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.target = port
        self.reset()

    def reset(self):
        self.requests, self.drops = [], lambda method, path: False

    def handle_error(self, request, address):
        """A client that is stopped leaves without its answer."""


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        self.server.requests.append((self.command, self.path))
        drops, size = self.server.drops(self.command, self.path), int(self.headers.get("Content-Length", 0))
        if drops and size:
            self.rfile.read(size // 2)
            return self.hang_up()
        target = http.client.HTTPConnection("127.0.0.1", self.server.target)
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        target.request(self.command, self.path, self.rfile.read(size), headers)
        answer = target.getresponse()
        body = answer.read()
        target.close()
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() != "connection":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if drops else body)
        return self.hang_up() if drops else None

    def hang_up(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward
