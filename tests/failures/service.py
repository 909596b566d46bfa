"""A small S3 service on loopback, which can be told to misbehave."""

import hashlib
import http.server
import re
import urllib.parse
from xml.sax.saxutils import escape


class Service(http.server.ThreadingHTTPServer):
    """It has the one bucket "runs"."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.region, self.most_bytes = {}, "us-east-1", float("inf")
        self.honours_conditions = True
        self.loses_reply = lambda key: False
        self.refusal = lambda method, key: None
        """Returns the status and the code with which to refuse a request, if any."""

    def spec(self, **more):
        return {
            "driver": "s3",
            "bucket": "runs",
            "path": "run",
            "endpoint": f"http://127.0.0.1:{self.server_port}",
            "s3_request_retries": {"max_retries": 2, "initial_delay": "1ms", "max_delay": "2ms"},
            **more,
        }


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_HEAD(self):
        self._reply(403, headers={"x-amz-bucket-region": self.server.region})

    def _serve(self):
        url, service = urllib.parse.urlsplit(self.path), self.server
        key = urllib.parse.unquote(url.path).removeprefix("/runs").removeprefix("/")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if f"/{service.region}/s3/" not in self.headers["Authorization"]:
            return self._refuse(400, "AuthorizationHeaderMalformed")
        if refusal := service.refusal(self.command, key):
            return self._refuse(*refusal)
        if self.command == "PUT":
            return self._put(key, body)
        if self.command == "DELETE":
            service.objects.pop(key, None)
            return self._reply(204)
        return self._get(key) if key else self._list(urllib.parse.parse_qs(url.query))

    do_GET = do_PUT = do_DELETE = _serve

    def _put(self, key, body):
        old, wanted = self.server.objects.get(key), self.headers["If-Match"]
        is_unmet = wanted and (old is None or wanted != _tag(old))
        is_unmet = is_unmet or (self.headers["If-None-Match"] and old is not None)
        if is_unmet and self.server.honours_conditions:
            return self._refuse(412, "PreconditionFailed")
        if len(body) > self.server.most_bytes:
            return self._refuse(400, "EntityTooLarge")
        self.server.objects[key] = body
        if self.server.loses_reply(key):
            return self._refuse(500, "InternalError")
        return self._reply(200, headers={"ETag": _tag(body)})

    def _get(self, key):
        if (body := self.server.objects.get(key)) is None:
            return self._refuse(404, "NoSuchKey")
        headers = {"ETag": _tag(body)}
        if self.headers["If-None-Match"] == headers["ETag"]:
            return self._reply(304)
        if not (asked := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return self._reply(200, body, headers)
        start = int(asked[1]) if asked[1] else max(len(body) - int(asked[2]), 0)
        part = body[start : int(asked[2]) + 1 if asked[1] and asked[2] else None]
        if not part:
            return self._refuse(416, "InvalidRange")
        headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(body)}"
        return self._reply(206, part, headers)

    def _list(self, query):
        prefix = query.get("prefix", [""])[0]
        keys = (key for key in sorted(self.server.objects) if key.startswith(prefix))
        entries = "".join(f"<Contents><Key>{escape(key)}</Key></Contents>" for key in keys)
        self._reply(200, f"<ListBucketResult>{entries}</ListBucketResult>".encode())

    def _refuse(self, status, code):
        # Its words are those of other faults, and must decide nothing.
        words = "<Message>No space left. NoSuchBucket AccessDenied DATA_LOSS</Message>"
        self._reply(status, f"<Error><Code>{code}</Code>{words}</Error>".encode() if code else b"")

    def _reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def _tag(body):
    return f'"{hashlib.md5(body).hexdigest()}"'
