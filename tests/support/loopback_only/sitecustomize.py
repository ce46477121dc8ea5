"""With this folder on PYTHONPATH, Python's sockets refuse any host but this one, and note it in $REFUSED_HOSTS."""

import os
import socket
import sys

OWN = {"", "0.0.0.0", "::", "::1", "localhost", socket.gethostname()}


def refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0] or ""
    else:
        return
    if host not in OWN and not str(host).startswith("127."):
        with open(os.environ["REFUSED_HOSTS"], "a") as log:
            print(host, sys.argv[0], file=log)
        raise OSError(f"tests may not contact {host}")


sys.addaudithook(refuse_other_hosts)
