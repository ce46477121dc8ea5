"""An HTTP proxy on loopback, in front of an object store. It records requests, and spoils those that it is told to."""

import http.client
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from lab import stores
from lab.processes import enter_namespace

# From a request's method and path to one of these:
#   pass     forward it
#   delay    forward it late
#   fail     answer 503
#   drop     close the connection, and forward nothing
#   lose     forward it, and close the connection instead of replying
#   reject   answer 501, as a store that does not know a header
#   ignore   forward it without its conditions, as to a store that has none
#   unquoted refuse a write whose If-Match has quotes, as Ceph does
Fault = Callable[[str, str], str]


def at_random(seed: int, share: float = 0.2) -> Fault:
    """Spoil this share of all requests, and also lose the replies to this share of the commits."""
    chance = random.Random(seed)

    def fault(method: str, path: str) -> str:
        if method == "PUT" and path.endswith("index.json") and chance.random() < share:
            return "lose"
        return chance.choice(["delay", "fail", "drop", "lose"]) if chance.random() < share else "pass"

    return fault


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Proxy"

    def forward(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        self.server.requests.append((self.command, self.path, fault, len(body)))
        self.close_connection = fault in ("drop", "lose")
        is_quoted = self.command == "PUT" and '"' in self.headers.get("If-Match", "")
        status = {"fail": 503, "reject": 501, "unquoted": 412 if is_quoted else None}.get(fault)
        if status:
            self._reply(status, [("Content-Length", "0")], b"")
        if status or fault == "drop":
            return
        if fault == "delay":
            time.sleep(random.random())
        headers = {
            name: value for name, value in self.headers.items() if fault != "ignore" or name[:3].lower() != "if-"
        }
        store = http.client.HTTPConnection(self.server.store, timeout=120)
        store.request(self.command, self.path, body, headers)
        response = store.getresponse()
        content = response.read()
        store.close()
        length = response.getheader("Content-Length", "0") if self.command == "HEAD" else str(len(content))
        own = ("content-length", "transfer-encoding", "connection")
        kept = [(name, value) for name, value in response.getheaders() if name.lower() not in own]
        if fault != "lose":
            self._reply(response.status, [*kept, ("Content-Length", length)], content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def _reply(self, status: int, headers: list[tuple[str, str]], content: bytes) -> None:
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def handle(self) -> None:
        with suppress(OSError, http.client.HTTPException):  # clients are killed at any moment
            super().handle()


class Proxy(ThreadingHTTPServer):
    """Use it as a context manager. `variables` are those of a client that goes through it."""

    request_queue_size = 128

    def __init__(self, store_variables: dict[str, str], namespace: str | None = None) -> None:
        """Listen on the loopback address of this network namespace. The store is in the caller's."""
        self.store = store_variables["AWS_ENDPOINT_URL"].removeprefix("http://")
        self.fault: Fault = lambda method, path: "pass"
        self.requests: list[tuple[str, str, str, int]] = []  # the method, path, fault and size of each

        def listen() -> None:
            enter_namespace(namespace)
            ThreadingHTTPServer.__init__(self, ("127.0.0.1", 0), _Handler)

        with ThreadPoolExecutor(1) as pool:  # only that thread changes its namespace
            pool.submit(listen).result()
        endpoint = f"http://127.0.0.1:{self.server_port}"
        self.variables = stores.variables(endpoint, store_variables["AWS_SECRET_ACCESS_KEY"])

    def __enter__(self) -> "Proxy":
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()
