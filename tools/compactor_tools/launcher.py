"""Starts a real Open WebUI on loopback, with its own data folder."""

import importlib.util
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import httpx

from .api import Api, HostError

START_TIMEOUT_SECONDS = 180
NOWHERE = "http://127.0.0.1:9"
MISSING_HOST = (
    "This command starts an Open WebUI of its own. Run it with `uv run` in a checkout, or install the `host` extra: "
    "`uvx --from 'context-compactor[host] @ <git URL or wheel>' compactor ...`"
)


def prepare_to_host() -> None:
    if importlib.util.find_spec("open_webui") is None:
        raise HostError(MISSING_HOST)
    signal.signal(signal.SIGTERM, _interrupt_once)


def _interrupt_once(*_: object) -> None:
    """A kill stops the host too, as Ctrl-C does. Under `uv run` it can arrive twice, and must not break the cleanup."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Host:
    def __init__(
        self,
        folder: Path,
        *,
        openai_url: str = "",
        ollama_url: str = "",
        port: int = 0,
        env: Mapping[str, str] | None = None,
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.port = folder, port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = folder / f"open-webui-{self.port}.log"
        self.account = {"name": "Admin", "email": "admin@example.com", "password": secrets.token_urlsafe(9)}
        # The user's own Open WebUI settings, such as DATABASE_URL, must not reach this one.
        inherited = ("PATH", "HOME", "LANG", "TMPDIR", "SYSTEMROOT", "TIKTOKEN_CACHE_DIR", "SSL_CERT_FILE")
        self.env = {key: os.environ[key] for key in inherited if key in os.environ} | {
            "DATA_DIR": str(folder),
            "STATIC_DIR": str(folder / "static"),
            "WEBUI_SECRET_KEY": secrets.token_hex(32),
            "USE_SLIM_DOCKER": "true",
            "OFFLINE_MODE": "true",
            "ENABLE_VERSION_UPDATE_CHECK": "false",
            "ENABLE_OPENAI_API": str(bool(openai_url)),
            "OPENAI_API_BASE_URL": openai_url or NOWHERE,
            "ENABLE_OLLAMA_API": str(bool(ollama_url)),
            "OLLAMA_BASE_URL": ollama_url or NOWHERE,
            "MODELS_CACHE_TTL": "0.001",
            "HTTPS_PROXY": NOWHERE,  # keeps the host, and tiktoken's download, off the internet
            **(env or {}),
        }
        self.process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        serve = [sys.executable, "-c", "from open_webui import app; app()", "serve"]
        with self.log.open("ab") as log:
            address = ["--host", "127.0.0.1", "--port", str(self.port)]
            self.process = subprocess.Popen([*serve, *address], env=self.env, cwd=self.folder, stdout=log, stderr=log)
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                httpx.get(f"{self.url}/ready", trust_env=False).raise_for_status()
            except httpx.HTTPError:
                time.sleep(0.2)
            else:
                return
        self.stop()
        raise HostError(f"Open WebUI did not start. Its log ends: {self.log.read_text(errors='replace')[-1_500:]}")

    def stop(self) -> None:
        """A kill: its data is either thrown away or meant to survive one."""
        if self.process and self.process.poll() is None:
            self.process.kill()
            self.process.wait()

    def sign_up(self) -> Api:
        """The first account is the admin."""
        return Api(self.url).signed_in("signup", self.account)
