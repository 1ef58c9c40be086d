"""tiktoken's download has no timeout, so counting must never wait for it."""

import socket

from compactor.core.tokens import ESTIMATE
from compactor.host.vocabulary import counter_for
from compactor.settings.resolve import Settings


def test_counting_goes_on_while_the_download_hangs(monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_proxy:
        silent_proxy.settimeout(30)
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{silent_proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))
        assert counter_for(["any-model"], Settings()) is ESTIMATE
        with silent_proxy.accept()[0]:
            assert counter_for(["any-model"], Settings()).text("Still counting") > 0
