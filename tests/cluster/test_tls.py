"""A scheduler has all its connections in one thread. This matters with OpenSSL 3.4 or later."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest

from tallgrass.cluster.certificates import new_certificates, security


def connect(pems):
    """The scheduler's end, and the client's."""
    listening = security(pems, "scheduler").get_listen_args("scheduler")["ssl_context"]
    connecting = security(pems, "client").get_connection_args("client")["ssl_context"]
    one, other = socket.socketpair()
    with ThreadPoolExecutor(1) as pool:
        client = pool.submit(connecting.wrap_socket, other)
        return listening.wrap_socket(one, server_side=True), client.result()


@pytest.mark.parametrize("side", [0, 1], ids=["scheduler", "client"])
def test_a_broken_connection_leaves_the_others_alone(side):
    pems = new_certificates()
    broken, sound = connect(pems), connect(pems)
    for one, other in (broken, sound):  # The end of the handshake, which a client reads with its first data.
        one.send(b"!")
        other.recv(1)
    broken[1 - side].close()
    with broken[side], pytest.raises(OSError):
        broken[side].send(b"lost")
    with sound[0], sound[1]:
        sound[side].setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            sound[side].recv(4)
        sound[1 - side].send(b"kept")
        assert sound[side].recv(4) == b"kept"
