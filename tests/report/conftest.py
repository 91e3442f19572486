import json
import shutil
import subprocess

import pytest

FLAGS = [
    "--headless",
    "--no-sandbox",  # It cannot be set up for root, or in most containers. Only our own pages are opened.
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--window-size=1300,1700",
    "--remote-debugging-pipe",
]
WITH_PIPES = 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1'


class Browser:
    """One tab of Chromium, driven over the DevTools protocol on a pair of pipes."""

    def __init__(self, process):
        self.process, self.events, self._unread, self._session = process, [], b"", {}
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.send(f"{domain}.enable")

    def _receive(self):
        while b"\0" not in self._unread:
            more = self.process.stdout.read(1 << 16)
            assert more, "Chromium has stopped"
            self._unread += more
        message, self._unread = self._unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def send(self, method, **params):
        self.process.stdin.write(
            json.dumps({"id": 1, "method": method, "params": params, **self._session}).encode() + b"\0"
        )
        while "id" not in (reply := self._receive()):
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def heard(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def open(self, path, scheme="light"):
        self.send("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.events.clear()
        self.send("Page.navigate", url=path.as_uri())
        while not self.heard("Page.loadEventFired"):
            self._receive()

    def evaluate(self, expression):
        """After the next frame is painted."""
        expression = f"new Promise(requestAnimationFrame).then(() => ({expression}))"
        reply = self.send("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def text(self, selector):
        return self.evaluate(f"document.querySelector({json.dumps(selector)}).innerText")

    def centre(self, selector):
        box = self.evaluate(f"document.querySelector({json.dumps(selector)}).getBoundingClientRect().toJSON()")
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    def mouse(self, action, x, y, **details):
        self.send("Input.dispatchMouseEvent", type=f"mouse{action}", x=x, y=y, **details)

    def click(self, x, y):
        for action in ("Pressed", "Released"):
            self.mouse(action, x, y, button="left", clickCount=1)

    @property
    def complaints(self):
        errors = [each for each in self.heard("Log.entryAdded") if each["entry"]["level"] == "error"]
        return self.heard("Runtime.exceptionThrown") + errors


@pytest.fixture(scope="session")
def chromium(tmp_path_factory):
    program = shutil.which("chromium") or pytest.skip("the page is tested in Chromium: apt-get install chromium")
    argv = ["sh", "-c", WITH_PIPES, "sh", program, *FLAGS, f"--user-data-dir={tmp_path_factory.mktemp('chromium')}"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()


@pytest.fixture
def browser(chromium):
    yield chromium
    assert chromium.complaints == []
