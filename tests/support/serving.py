"""A real server on loopback: in this process, where a test can reach its insides, or in one of its own."""

import asyncio
import json
import os
import re
import socket
import subprocess
import threading
import time
from contextlib import contextmanager

import httpx
import openai

from steelyard.planner.devices import find_device
from steelyard.planner.options import Options
from steelyard.server.access import Access
from steelyard.server.lifetime import bind, listening
from steelyard.server.lineup import of_named
from steelyard.server.model_manager import ModelManager, Settings
from support.command import COMMAND
from support.inside import saying

NAME = "tiny"


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)
    return value


def events(text):
    """The (name, data) of each server-sent event in a stream's text. Data that is no JSON object stays text."""
    found = []
    for block in text.split("\n\n"):
        fields = dict(line.split(": ", 1) for line in block.split("\n") if line and not line.startswith(":"))
        if data := fields.get("data"):
            found.append((fields.get("event"), json.loads(data) if data.startswith("{") else data))
    return found


class Served:
    def __init__(self, url, api_key=None):
        self.url = url
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=api_key or "none", max_retries=0, timeout=120)
        self.http = httpx.Client(base_url=url, timeout=120)

    def chat(self, content="Hello", **fields):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.client.chat.completions.create(**{"model": NAME, "messages": messages} | fields)

    def complete(self, prompt="Hello", **fields):
        return self.client.completions.create(**{"model": NAME, "prompt": prompt} | fields)

    def connect(self):
        """A bare connection, which buffers little of what it is sent."""
        connection = socket.socket()
        connection.settimeout(30)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        connection.connect(("127.0.0.1", int(self.url.rpartition(":")[2])))
        return connection

    def posted(self, body, key="none", path="/v1/completions"):
        """A connection that has made a request, and whose reply nobody reads."""
        data = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
        connection = self.connect()
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode())
        return connection

    def live(self):
        return self.http.get("/plan").json()["live"]


class Inside(Served):
    host: ModelManager

    @property
    def resident(self):
        """The first model, which must be loaded."""
        return self.loaded(self.host.first.name)

    def loaded(self, name):
        return self.host.residency.residents[self.host.find(name)].model

    @property
    def scheduler(self):
        return self.resident.core._loop.scheduler

    @property
    def sequences(self):
        return len(self.scheduler.running) + self.scheduler.num_waiting

    @property
    def holds_nothing(self):
        return not (self.host.quotas.places.in_use or self.host.quotas.memory.in_use)

    @contextmanager
    def around_steps(self, wrapper, name=""):
        """`wrapper(launch, step)` stands in for the back end's `launch`."""
        core = self.loaded(name).core
        backend = core._loop.executor
        launch = backend.launch
        backend.launch = lambda step: wrapper(launch, step)
        try:
            yield
        finally:
            until(lambda: not core.busy)
            backend.launch = launch

    def saying(self, *replies):
        return saying(self.resident.core, self.resident.text_processor, *replies)

    def prompt_of(self, path, body):
        """The text of the prompt that a request produces. It must be served."""
        with self.saying("") as prompts:
            response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return prompts[0]

    @contextmanager
    def gated(self, name=""):
        """Each step waits for one release of the semaphore, whose `reached` is set once a step has come to it."""
        gate, open_ = threading.Semaphore(0), threading.Event()
        gate.reached = threading.Event()

        def waiting(launch, step):
            gate.reached.set()
            while not open_.is_set() and not gate.acquire(timeout=0.005):
                pass
            return launch(step)

        with self.around_steps(waiting, name):
            try:
                yield gate
            finally:
                open_.set()


@contextmanager
def serving(model, api_key=None, max_queue=512, swappable=(), access=None, others=(), name=NAME, **options):
    """`others` are served beside `model`."""
    options = Options(**{"device": "cpu", "threads": 1, "context": 1024, "batch": 4} | options)
    access = access or Access([api_key] if api_key else [])
    models = [str(each) for each in (model, *others)]
    lineup = of_named(models, options, find_device(options), name, [str(each) for each in swappable])
    ready, stop = threading.Event(), threading.Event()

    async def run():
        served.host = ModelManager(lineup, Settings(access, max_queue, 5.0))
        async with listening(served.host, bound, asyncio.Event()):
            ready.set()
            await asyncio.to_thread(stop.wait)

    with bind("127.0.0.1", 0) as bound:
        served = Inside(f"http://127.0.0.1:{bound.getsockname()[1]}", api_key)
        thread = threading.Thread(target=asyncio.run, args=[run()])
        thread.start()
        try:
            assert ready.wait(30)
            yield served
        finally:
            served.client.close()
            served.http.close()
            stop.set()
            thread.join()


@contextmanager
def serve_command(*arguments, name=NAME, env=None):
    """Yields the server, with its `process`."""
    command = [*COMMAND, "serve", *([f"--name={name}"] if name else []), "--port=0", "--threads=1", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | (env or {}), **pipes) as process:
        try:
            started = re.fullmatch(r"Serving .* at http://.*:(\d+)\n", process.stdout.readline())
            assert started, process.stderr.read()
            served = Served(f"http://127.0.0.1:{started[1]}")
            served.process = process
            yield served
        finally:
            process.kill()
