"""The service on a real port, in a thread of this process."""

import socket
import threading
from contextlib import contextmanager

import httpx
import uvicorn

from loopwright_service import create_app


@contextmanager
def serving(store, behind=lambda app: app):
    app = create_app(store, is_stopping=lambda: server.should_exit)
    server = uvicorn.Server(uvicorn.Config(behind(app), log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
            try:
                yield server, http
            finally:
                server.should_exit = True
        thread.join(60)
