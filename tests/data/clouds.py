"""Loopback stand-ins for cloud stores: what their clients ask of them."""

import json
import re
import zlib
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, unquote, urlsplit


class _Objects(BaseHTTPRequestHandler):
    def parse_request(self):
        is_valid = super().parse_request()
        parts = urlsplit(self.path)
        self.route, self.query = unquote(parts.path), dict(parse_qsl(parts.query))
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.objects = self.server.objects
        if is_valid and getattr(self.server, "busy", 0):
            self.server.busy -= 1
            self.reply(503, Retry_After=7)
            return False
        return is_valid

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_range(self, data, wanted, **headers):
        start, end = map(int, re.findall(r"\d+", wanted))
        if start >= len(data):
            return self.reply(416)
        span = f"bytes {start}-{min(end, len(data) - 1)}/{len(data)}"
        return self.reply(206, data[start : end + 1], Content_Range=span, **headers)

    def listed(self):
        return [name for name in self.objects if name.startswith(self.query["prefix"])]

    def do_DELETE(self):
        del self.objects[self.name]
        self.reply(self.DELETED)

    def log_message(self, *_):
        pass


class RefusingS3(_Objects):
    """What moto does not model. It answers with `server.refusal`, and notes who would pay."""

    protocol_version = "HTTP/1.1"  # An upload expects `100 Continue`.

    def do_GET(self):
        status, code = self.server.refusal
        self.server.payers.append(self.headers["x-amz-request-payer"])
        self.reply(status, f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode())

    do_HEAD = do_PUT = do_DELETE = do_GET


class Plain(_Objects):
    """A web server, and as much of S3 as reading takes. A `private` one wants a login."""

    def do_GET(self):
        self.server.logins.append(self.headers["Authorization"])
        found = self.objects.get(self.route)
        if getattr(self.server, "private", False) and not self.headers["Authorization"]:
            self.reply(403)
        elif isinstance(found, str):
            self.reply(307, Location=found)
        else:
            self.reply(*(200, found) if found else (404,))


class GoogleCloud(_Objects):
    DELETED = 204

    @property
    def name(self):
        return self.route.partition("/o/")[2]

    def do_GET(self):
        if self.route.endswith("/o"):
            self.reply(200, json.dumps({"items": [{"name": n} for n in self.listed()]}).encode())
        elif self.name not in self.objects:
            self.reply(404)
        elif self.query.get("alt") != "media":
            data = self.objects[self.name]
            about = {"size": len(data), "generation": zlib.crc32(data)}
            self.reply(200, json.dumps(about).encode())
        else:
            self.send_range(self.objects[self.name], self.headers["Range"])

    def do_POST(self):
        boundary = b"\r\n--" + self.headers.get_param("boundary").encode()
        about, data = (part.partition(b"\r\n\r\n")[2] for part in self.body.split(boundary)[:2])
        self.objects[json.loads(about)["name"]] = data
        self.reply(200, about)


class Azure(_Objects):
    DELETED = 202

    @property
    def name(self):
        return self.route.partition("/bucket/")[2]

    def do_GET(self):
        if self.query.get("comp") == "list":
            blobs = "".join(f"<Blob><Name>{name}</Name></Blob>" for name in self.listed())
            page = f"<EnumerationResults><Blobs>{blobs}</Blobs><NextMarker/></EnumerationResults>"
            self.reply(200, page.encode(), Content_Type="application/xml")
        elif self.name not in self.objects:
            self.reply(404, x_ms_error_code="BlobNotFound")
        elif self.command == "HEAD":
            data = self.objects[self.name]
            self.reply(200, data, x_ms_blob_type="BlockBlob", ETag=zlib.crc32(data))
        else:
            wanted = self.headers["x-ms-range"]
            self.send_range(self.objects[self.name], wanted, x_ms_blob_type="BlockBlob")

    do_HEAD = do_GET

    def do_PUT(self):
        self.objects[self.name] = self.body
        self.reply(201)
