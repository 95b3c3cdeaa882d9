"""Starts an OpenAI-compatible server on loopback, for the serving benchmark and the tests."""

import base64
import contextlib
import io
import os
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple


class Server(NamedTuple):
    url: str
    pid: int


@contextlib.contextmanager
def running_server(command: Sequence[str], log: Path) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with log.open("w") as file:
        process = subprocess.Popen(
            [*command, "--port", str(port)], stdout=file, stderr=file, start_new_session=True
        )
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 1200
        while not _is_healthy(url):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start:\n{log.read_text()[-8000:]}")
            time.sleep(0.5)
        yield Server(url, process.pid)
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):  # any of its workers that are left
            os.killpg(process.pid, signal.SIGKILL)


def _is_healthy(url: str) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=10):
        return True
    return False


def chat_messages(photos: Sequence[Any], text: str) -> list[Any]:
    content: list[Any] = []
    for photo in photos:
        photo.save(file := io.BytesIO(), "png")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        content.append({"type": "image_url", "image_url": {"url": url}})
    return [{"role": "user", "content": [*content, {"type": "text", "text": text}]}]
