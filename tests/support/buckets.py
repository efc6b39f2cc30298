"""Cloud Storage on loopback: the emulator, behind a gate that can refuse requests as the real service does."""

import http.client
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from gcp_storage_emulator.server import create_server
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage

from tests.support.processes import free_port

BUCKET = "bucket"


class Service(ThreadingHTTPServer):
    def __init__(self, emulator_port):
        super().__init__(("127.0.0.1", 0), Gate)
        self.emulator_port = emulator_port
        self.emulator_url = f"http://127.0.0.1:{emulator_port}"
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refuse = lambda method, path: None  # or a status
        self.spoil = lambda method, path: None  # or "silent" for no answer, "stalled" or "cut" for half of one
        self.requests = []  # the method, the path and the bytes answered
        self.one_at_a_time = threading.Lock()  # as the emulator takes them
        endpoint = {"api_endpoint": self.emulator_url}
        self.bucket = storage.Client("none", AnonymousCredentials(), client_options=endpoint).bucket(BUCKET)

    def put(self, name, data):
        self.bucket.blob(name).upload_from_string(data, "application/octet-stream")
        return f"gs://{BUCKET}/{name}"

    def put_folder(self, name, folder):
        for file in folder.iterdir():
            self.put(f"{name}/{file.name}", file.read_bytes())
        return f"gs://{BUCKET}/{name}"

    def lacks_generation(self, path):
        """The emulator serves an object's latest generation, whichever is asked for."""
        address = urlsplit(path)
        if not (asked := parse_qs(address.query).get("generation")):
            return False
        with self.one_at_a_time:
            blob = self.bucket.get_blob(unquote(address.path.partition("/o/")[2]))
        return not blob or [str(blob.generation)] != asked


class Gate(BaseHTTPRequestHandler):
    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status = self.server.refuse(self.command, self.path)
        if not status and self.server.lacks_generation(self.path):
            status = 404
        if status:
            headers, answer = [], json.dumps({"error": {"code": status, "message": "refused"}}).encode()
        else:
            with self.server.one_at_a_time:
                connection = http.client.HTTPConnection("127.0.0.1", self.server.emulator_port)
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                status, headers, answer = response.status, response.getheaders(), response.read()
            # An object's download link must lead through the gate too.
            answer = answer.replace(f"{self.server.emulator_url}/".encode(), f"{self.server.url}/".encode())
        self.server.requests.append((self.command, self.path, len(answer)))
        fault = self.server.spoil(self.command, self.path)
        if fault != "silent":
            self.answer(status, headers, answer, len(answer) // 2 if fault else len(answer))
        if fault in ("silent", "stalled"):
            self.rfile.read()  # until the client hangs up

    def answer(self, status, headers, answer, num_bytes):
        self.send_response_only(status)
        for name, value in (dict(headers) | {"Content-Length": len(answer)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer[:num_bytes])

    do_GET = do_POST = do_PUT = do_DELETE = handle_request


@contextmanager
def cloud_storage():
    port = free_port()
    with create_server("127.0.0.1", port, in_memory=True, default_bucket=BUCKET), Service(port) as service:
        threading.Thread(target=service.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield service
        finally:
            service.shutdown()
