"""As the user `nobody`: try the given loopback ports and folder, and print what answered."""

import asyncio
import encodings.idna  # noqa: F401
import json
import os
import pwd
import ssl
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import distributed.comm.tcp  # noqa: F401
import tornado.platform.asyncio  # noqa: F401
from distributed.core import rpc

from tallgrass.cluster.certificates import new_certificates, security

PAGES = "/ /status /tallgrass /x/tallgrass /sitemap.json /health /metrics /info/main/workers.html //status"


async def answers(address, arguments):
    # TLS gives a ValueError where a plain server speaks first.
    with suppress(OSError, ValueError):
        async with asyncio.timeout(3), rpc(address, connection_args=arguments) as server:
            return bool(await server.identity())
    return False


def serves(port, page):
    with suppress(OSError, HTTPException), closing(HTTPConnection("127.0.0.1", port, timeout=1)) as server:
        server.request("GET", page)
        return server.getresponse().status != 404
    return False


def is_readable(path):
    with suppress(OSError):
        return path.read_bytes() is not None
    return False


async def main(folder, *ports):
    own = security(new_certificates(), "client").get_connection_args("client")
    # It trusts any server, so that a refusal is the server's.
    own["ssl_context"].verify_mode = ssl.CERT_NONE
    ways = {f"tcp://127.0.0.1:{port}": {} for port in ports}
    ways |= {f"tls://127.0.0.1:{port}": own for port in ports}
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    # Only now, since that user need not be able to read this Python.
    user = pwd.getpwnam("nobody")
    os.setgroups([])
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)
    answered = await asyncio.gather(*(answers(*way) for way in ways.items()))
    pages = [(int(port), page) for port in ports for page in PAGES.split()]
    served = await asyncio.gather(*(asyncio.to_thread(serves, *each) for each in pages))
    found = {
        "servers": [address for address, did in zip(ways, answered, strict=True) if did],
        "pages": [each for each, did in zip(pages, served, strict=True) if did],
        "files": [path.name for path in files if is_readable(path)],
    }
    print(json.dumps(found))


if __name__ == "__main__":
    import concurrent.futures.thread  # noqa: F401

    asyncio.run(main(*sys.argv[1:]))
