"""An S3 server on loopback, and a proxy in front of it that lists the requests and can cut them off."""

import http.client
import http.server
import re
import secrets
import subprocess
import sys
import threading

_PROGRAM = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.disable()
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""
_DENIED = b"<Error><Code>InvalidAccessKeyId</Code><Message>No such access key.</Message></Error>"


def environment(endpoint, key="right"):
    """With these, a client asks nobody else for an address or for credentials."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": "secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
        "NO_PROXY": "*",
        "no_proxy": "*",
    }


class Server:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([sys.executable, "-c", _PROGRAM], **pipes)
        self.port = int(self._process.stdout.readline())

    def close(self):
        with self._process:
            self._process.kill()


class Bucket:
    """`before(method, path)` is called for each request. If it returns True, the server is down for that one."""

    def __init__(self, server):
        self._port, self._name = server.port, f"runs-{secrets.token_hex(4)}"
        self.requests, self.before = [], lambda method, path: False
        self.to_conditions = None  # the status and code with which conditional writes are refused
        self.ask("PUT", "")
        self._proxy = http.server.ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
        self._proxy.handle_error = lambda *_: None  # clients are killed in the middle of requests
        threading.Thread(target=self._proxy.serve_forever, args=[0.05], daemon=True).start()
        self.url, self.env = (
            f"s3://{self._name}/run",
            environment(f"http://127.0.0.1:{self._proxy.server_port}"),
        )

    def _forward(self, method, path, body, headers):
        connection = http.client.HTTPConnection("127.0.0.1", self._port)
        try:
            connection.request(method, path, body, headers)
            answer = connection.getresponse()
            return answer.status, answer.getheaders(), answer.read()
        finally:
            connection.close()

    def ask(self, method, path, body=b""):
        headers = {"Authorization": "AWS4-HMAC-SHA256 Credential=right/20260101/us-east-1/s3/aws4_request"}
        status, _, data = self._forward(
            method, f"/{self._name}{path}", body, headers | {"Content-Type": "a/b"}
        )
        assert status < 300, data
        return data

    def keys(self):
        return re.findall(r"<Key>(.*?)</Key>", self.ask("GET", "?list-type=2").decode())

    def steps(self):
        return [int(key.split("-")[2]) for key in self.keys() if key.endswith("manifest.json")]

    def _handler(bucket):
        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def answer(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if bucket.before(self.command, self.path):
                    self.close_connection = True
                    return
                key = re.search(r"Credential=(\w+)", self.headers["Authorization"])[1]
                bucket.requests.append((self.command, self.path, key))
                if "If-None-Match" in self.headers and bucket.to_conditions:
                    status, code = bucket.to_conditions
                    headers, data = [], f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode()
                elif key == "wrong":
                    status, headers, data = 403, [], _DENIED
                else:
                    sent = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
                    status, headers, data = bucket._forward(self.command, self.path, body, sent)
                self.send_response_only(status)
                for name, value in ({"Content-Length": len(data)} | dict(headers)).items():
                    if name not in ("Connection", "Transfer-Encoding"):
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else data)

            do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = answer

        return Handler

    def close(self):
        self._proxy.shutdown()
        self._proxy.server_close()
