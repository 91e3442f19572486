"""Who may ask, the limits, clients that leave, the log and the end. Each test has a server of its own on loopback."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import openai
import pytest
import small_data
from small_chats import said

import holdall as ha
from holdall.generate.sampling import Sampler
from holdall.server import limits, service

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

POST = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\n"


def ask(port, path="/v1/completions", body=None, **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def sending(port, data):
    connection = socket.create_connection(("127.0.0.1", port), timeout=30)
    connection.sendall(data)
    return connection


def posted(**fields):
    body = json.dumps(fields).encode()
    return POST + b"content-length: %d\r\n\r\n%s" % (len(body), body)


def status_of(connection):
    """The status of the reply, or None if the server closes the connection without one."""
    with connection, suppress(ConnectionResetError):
        return int(connection.recv(12)[9:] or 0) or None


def until_in_hand(port, count):
    for _ in range(3000):
        if ask(port, "/health")[1]["requests"] == count:
            return
        time.sleep(0.01)
    pytest.fail(f"the server never had {count} requests in hand")


def test_the_key_and_the_names_of_loopback(serving, model, monkeypatch):
    monkeypatch.setenv("HOLDALL_API_KEY", "sesame")
    client = serving(model, max_length=32)
    port, key = client.base_url.port, {"Authorization": "Bearer sesame"}
    with pytest.raises(openai.AuthenticationError):
        client.models.list()
    assert client.with_options(api_key="sesame").models.list().data
    for given in ("", "Bearer", "Basic sesame", "Bearer sesam", "Bearer sésame"):
        assert ask(port, body="{}", Authorization=given)[0] == 401
    assert ask(port, "/health") == (200, {"status": "ok", "requests": 0})
    for name in ("localhost", f"LOCALHOST:{port}", "[::1]:80", "127.0.0.1"):
        assert ask(port, "/v1/models", Host=name, Origin=f"http://{name}", **key)[0] == 200
    for name in ("example.test", "localhost.example.test", "127.0.0.1.example.test", "localhost@example.test", "null"):
        assert ask(port, "/v1/models", Host=name, **key)[0] == ask(port, "/health", Origin=name)[0] == 403
        assert ask(port, "/v1/models", Origin=f"https://{name}", **key)[0] == 403


def test_what_cannot_be_served_is_refused_at_the_start(tmp_path):
    for settings, words in (
        ({"host": "0.0.0.0"}, "needs a key"),
        ({"api_key": ""}, "empty"),
        ({"port": 70000}, "port"),
    ):
        with pytest.raises(ha.InputError, match=words):
            service.serve(tmp_path / "never opened", **{"port": 0} | settings)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ha.InputError, match="cannot listen"):
        service.serve(tmp_path / "never opened", port=taken.getsockname()[1])
    with pytest.raises(ha.InputError, match="holdall run"):
        service.serve(small_data.text_model(tmp_path / "classifier"), port=0)


def test_bodies_that_are_large_slow_or_malformed(serving, model, monkeypatch):
    port = serving(model, max_length=32).base_url.port
    for body in (b"{", b"[]", b"\xff", b"[" * 5000, b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}'):
        assert ask(port, body=body)[0] == 400
    assert ask(port, body=json.dumps({"prompt": "a", "metadata": [0] * 9000}))[0] == 413
    assert ask(port, body=iter([b'{"prompt":', b'"a"}']))[0] == 200
    # Neither of these bodies ever ends.
    assert status_of(sending(port, POST + b"content-length: 999999999\r\n\r\n")) == 413
    assert (
        status_of(sending(port, POST + b"transfer-encoding: chunked\r\n\r\n" + b"4000\r\n%16384s\r\n" % b"" * 5)) == 413
    )
    assert status_of(sending(port, POST + b"x: " + b"y" * 40000)) in (400, None)
    monkeypatch.setattr(limits, "WAIT_SECONDS", 0.3)
    slow = [sending(port, each) for each in (b"", POST, POST + b"content-length: 9\r\n\r\n{")]
    assert [*map(status_of, slow)] == [None, None, 408]
    until_in_hand(port, 0)


def test_silent_connections_are_bounded_and_keep_nobody_out(serving, model, monkeypatch):
    monkeypatch.setattr(limits, "WAIT_SECONDS", 600)
    port = serving(model, max_length=32, parallel=1, queue=0).base_url.port
    with ExitStack() as stack:
        silent = [stack.enter_context(sending(port, b"")) for _ in range(limits.Limits(1, 0, 0).connections)]
        assert ask(port, "/health")[0] == 200
        assert status_of(silent[0]) is None


@pytest.mark.parametrize("streams", [False, True])
def test_a_full_queue_refuses_and_clients_that_leave_free_their_room(serving, model, monkeypatch, streams):
    chosen, may_go_on = [], threading.Event()
    monkeypatch.setattr(Sampler, "choose", lambda *_: may_go_on.wait(60) and (chosen.append(1) or 40))
    client = serving(model, max_length=64, parallel=1, queue=1)
    try:
        held = [sending(port := client.base_url.port, posted(prompt="a", max_tokens=50, stream=streams)) for _ in "ab"]
        until_in_hand(port, 2)
        with pytest.raises(openai.RateLimitError):
            client.completions.create(model="model", prompt="a")
        for each in held:
            each.close()
        until_in_hand(port, 0)
    finally:
        may_go_on.set()
    assert client.completions.create(model="model", prompt="a", max_tokens=3).usage.completion_tokens == 3
    assert len(chosen) <= 4


def test_a_fault_is_logged_without_the_prompt_and_the_server_goes_on(serving, model, monkeypatch, capfd, caplog):
    def fail(*_):
        raise ha.InputError("my secret")

    client = serving(model, max_length=64)
    with monkeypatch.context() as patch:
        patch.setattr(Sampler, "choose", fail)
        with pytest.raises(openai.InternalServerError):
            client.chat.completions.create(model="model", messages=said("my secret"))
        with pytest.raises(openai.APIError, match="its log"):
            list(client.chat.completions.create(model="model", messages=said("my secret"), stream=True))
    assert client.completions.create(model="model", prompt="my secret").choices
    log = "".join(capfd.readouterr()) + caplog.text
    assert (log.count("a request failed: InputError at"), "secret" in log) == (2, False)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_the_command_keeps_its_least_budget_and_answers_what_is_in_hand_before_it_stops(model, number):
    line = f"serve {model} --port 0 --max-length 256 --parallel 2 --queue 2 --budget min --threads 1 --json"
    with subprocess.Popen(
        [sys.executable, "-m", "holdall", *line.split()],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": str(Path(ha.__file__).parents[1])},
    ) as process:
        try:
            port = next(int(found[1]) for each in process.stderr if (found := re.search(r":(\d+)/v1", each)))
            nested = '{"a": [' + ",".join(["[" * 20 + "]" * 20] * 1700) + "]}"
            for _ in range(10):
                assert ask(port, body=nested)[0] == 413
                assert ask(port, "/v1/chat/completions", json.dumps({"messages": said("<s>" * 20000)}))[0] == 400
            late = sending(port, (request := posted(prompt="a", max_tokens=200))[:-1])
            until_in_hand(port, 1)
            process.send_signal(number)
            late.sendall(request[-1:])
            assert status_of(late) == 200
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    figures = json.loads(out)
    assert (process.returncode, err, figures["requests"]) == (0, "", 1)
    assert figures["measured_process_bytes"] <= figures["process_bytes"]
