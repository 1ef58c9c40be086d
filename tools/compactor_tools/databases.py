"""Starts real PostgreSQL and Redis servers on loopback, which is how Open WebUI outgrows one machine."""

import contextlib
import glob
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .api import HostError
from .launcher import free_port

# Debian keeps PostgreSQL's server programs off the PATH.
SEARCH_PATH = os.pathsep.join([*glob.glob("/usr/lib/postgresql/*/bin"), os.environ.get("PATH", "")])
INITDB = shutil.which("initdb", path=SEARCH_PATH)
HAS_DATABASES = bool(INITDB and shutil.which("redis-server"))
MISSING_DATABASES = (
    "This needs PostgreSQL and Redis: `apt install postgresql redis-server`, or the same from conda-forge."
)


@contextlib.contextmanager
def databases() -> Iterator[dict[str, str]]:
    """Yields the environment that points a host at them."""
    if not INITDB or not HAS_DATABASES:
        raise HostError(MISSING_DATABASES)
    programs, sql_port, redis_port = Path(INITDB).parent, str(free_port()), str(free_port())
    with tempfile.TemporaryDirectory() as folder:
        owner: dict[str, Any] = {"user": "nobody"} if os.geteuid() == 0 else {}  # PostgreSQL refuses to run as root
        if owner:
            shutil.chown(folder, "nobody")
        init = [INITDB, "-D", folder, "-U", "webui", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run(init, check=True, capture_output=True, cwd=folder, **owner)
        address = ["-h", "127.0.0.1", "-p", sql_port]
        postgres = [str(programs / "postgres"), "-D", folder, "-k", folder, "-N", "400", *address]
        redis = ["redis-server", "--bind", "127.0.0.1", "--port", redis_port, "--save", ""]
        with (
            _serving(postgres, [str(programs / "pg_isready"), *address], cwd=folder, **owner),
            _serving(redis, ["redis-cli", "-p", redis_port, "ping"], cwd=folder),
        ):
            yield {
                "DATABASE_URL": f"postgresql://webui@127.0.0.1:{sql_port}/postgres",
                "REDIS_URL": f"redis://127.0.0.1:{redis_port}/0",
                "WEBSOCKET_MANAGER": "redis",
                "WEBUI_SECRET_KEY": secrets.token_hex(32),
            }


@contextlib.contextmanager
def _serving(command: list[str], is_ready: list[str], **options: Any) -> Iterator[None]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as process:
        try:
            while subprocess.run(is_ready, capture_output=True).returncode:
                if process.poll() is not None:
                    raise HostError(f"{command[0]} did not start.")
                time.sleep(0.1)
            yield
        finally:
            process.send_signal(signal.SIGINT)  # PostgreSQL's fast shutdown
