"""A scheduler and workers that show nothing to another user of their machine. TLS guards their own ports."""

import hmac
import secrets
from collections import deque
from typing import Any

import distributed
from tornado.httputil import HTTPMessageDelegate, HTTPServerRequest
from tornado.routing import Router
from tornado.web import RedirectHandler

from tallgrass.cluster.pages import install_pages


def new_secret() -> str:
    return secrets.token_hex(16)


class PrivateScheduler(distributed.Scheduler):
    """Its pages lie under `/SECRET/`, and any other request finds none."""

    def __init__(self, secret: str, **options: Any) -> None:
        super().__init__(dashboard=True, **options)
        # Dask's own redirection is to an absolute path, which lacks the secret.
        self.http_application.add_handlers(".*", [("/", RedirectHandler, {"url": "status"})])
        install_pages(self)
        # Nothing is served until the event loop runs again.
        self.http_server.request_callback = _SecretRouter(secret, self.http_application)

    async def handle_worker(self, comm: Any, worker: str) -> None:
        # Dask would keep its last thousand tasks for each worker, with up to a megabyte of arguments in each.
        self.stream_comms[worker].recent_message_log = deque(maxlen=0)
        await super().handle_worker(comm, worker)


class PrivateWorker(distributed.Worker):
    def start_http_server(self, *_: Any, **__: Any) -> None:
        """It serves no pages. The scheduler's have its tasks, logs and memory."""


class _SecretRouter(Router):
    """Takes the secret off each request, as a proxy would.

    With Dask's `http_prefix`, `/` and `/sitemap.json` give the prefix away, and it reaches the logs.
    """

    def __init__(self, secret: str, pages: Router) -> None:
        self._prefix, self._pages = f"/{secret}/", pages

    def find_handler(self, request: HTTPServerRequest, **options: Any) -> HTTPMessageDelegate | None:
        # Dask's pages of workers and logs look for its stylesheets one folder too high.
        if request.path.startswith("/statics/"):
            return self._pages.find_handler(request, **options)
        length = len(self._prefix)
        if not hmac.compare_digest(request.path[:length].encode(), self._prefix.encode()):
            return None
        request.path = request.path[length - 1 :]
        request.uri = f"{request.path}?{request.query}" if request.query else request.path
        return self._pages.find_handler(request, **options)
