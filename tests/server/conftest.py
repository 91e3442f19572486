import queue
import threading
from contextlib import ExitStack

import openai
import pytest
from small_chats import chat_model

from holdall.server import service


@pytest.fixture(autouse=True)
def quiet_surroundings(monkeypatch, tmp_path, quick_collections):
    monkeypatch.delenv("HOLDALL_API_KEY", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def model(tmp_path):
    chat_model(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def serving(monkeypatch):
    """Starts a server on a thread, at a free port of loopback, and gives OpenAI's client for it."""
    started = queue.Queue()

    class Listener(service.Listener):
        async def startup(self, sockets):
            await super().startup(sockets)
            started.put((self, sockets[0].getsockname()[1]))

    def run(model, settings):
        try:
            service.serve(model, port=0, threads=1, **settings)
        except BaseException as error:
            started.put(error)

    def start(model, **settings):
        thread = threading.Thread(target=run, args=(model, settings), daemon=True)
        thread.start()
        if isinstance(found := started.get(timeout=120), BaseException):
            raise found
        stack.callback(thread.join)
        stack.callback(setattr, found[0], "should_exit", True)
        url, direct = f"http://127.0.0.1:{found[1]}/v1", openai.DefaultHttpxClient(trust_env=False)
        key = settings.get("api_key", "none")
        return stack.enter_context(openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct))

    monkeypatch.setattr(service, "Listener", Listener)
    with ExitStack() as stack:
        yield start
    assert started.empty()
