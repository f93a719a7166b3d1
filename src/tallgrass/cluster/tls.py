"""TLS on which a connection that breaks leaves the others alone."""

import ssl
from typing import Any

from distributed.security import Security

_SPARE = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)


class _ClearingSocket(ssl.SSLSocket):
    """With OpenSSL 3.4 or later, Python leaves a broken pipe in the thread's queue of errors, and reports it
    again for the next connection that the thread reads (python/cpython#148594)."""

    def close(self) -> None:
        super().close()
        # Python has no call to clear that queue, but clears it for each new connection.
        _SPARE.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_side=True)


class ClearingSecurity(Security):
    def get_connection_args(self, role: str) -> Any:
        return _use_clearing_sockets(super().get_connection_args(role))  # type: ignore[no-untyped-call]

    def get_listen_args(self, role: str) -> Any:
        return _use_clearing_sockets(super().get_listen_args(role))  # type: ignore[no-untyped-call]


def _use_clearing_sockets(arguments: dict[str, Any]) -> dict[str, Any]:
    arguments["ssl_context"].sslsocket_class = _ClearingSocket
    return arguments
