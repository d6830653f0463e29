"""A web server and a WebHDFS name node on loopback, which fail on request."""

import http.server
import json
import re
import threading
from contextlib import contextmanager
from urllib.parse import parse_qsl, unquote, urlsplit


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=(), sized=True):
        self.send_response(status)
        for item in {**({"Content-Length": len(body)} if sized else {}), **dict(headers)}.items():
            self.send_header(*item)
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent += len(body)
            self.wfile.write(body)


class Web(_Handler):
    """Serves `files`. `fault(handler)` may answer first, and then returns true."""

    def do_GET(self):
        server = self.server
        server.requests.append(self.command)
        if server.fault(self):
            return
        if (data := server.files.get(unquote(self.path))) is None:
            return self.answer(404)
        span = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if not (span and server.ranges):
            return self.answer(200, data)
        first, last = span.groups()
        self.answer(206, data[int(first) : int(last) + 1] if first else data[-int(last) :])

    do_HEAD = do_GET


class Hdfs(_Handler):
    """As HDFS does, it answers a rename onto a file with 200 and `{"boolean": false}`."""

    def do_GET(self):
        url, server, files = urlsplit(self.path), self.server, self.server.files
        self.name, query = unquote(url.path).removeprefix("/webhdfs/v1"), dict(parse_qsl(url.query))
        self.op, self.destination = query["op"], query.get("destination")
        name, body = self.name, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests.append(self.op)
        below = [key for key in files if key.rpartition("/")[0] == name]
        if server.fault(self):
            return
        if self.op in ("CREATE", "APPEND"):
            if "data" not in query:
                where = f"http://127.0.0.1:{server.server_port}{self.path}&data=1"
                return self.answer(307, headers={"Location": where})
            files[name] = (files[name] if self.op == "APPEND" else b"") + body
            server.clock += 1
            server.times[id(files[name])] = server.clock
            self.answer(200)
        elif self.op == "RENAME":
            if done := name in files and self.destination not in files:
                files[self.destination] = files.pop(name)
            self.json({"boolean": done})
        elif self.op in ("DELETE", "MKDIRS"):
            self.json({"boolean": self.op == "MKDIRS" or files.pop(name, None) is not None})
        elif name not in files and not below:
            self.json(
                {"RemoteException": {"exception": "FileNotFoundException", "message": ""}}, 404
            )
        elif self.op == "OPEN":
            self.answer(200, files[name][int(query["offset"]) :][: int(query["length"])])
        elif self.op == "LISTSTATUS":
            self.json({"FileStatuses": {"FileStatus": [self.status(key) for key in below]}})
        else:
            self.json({"FileStatus": self.status(name)})

    do_PUT = do_POST = do_DELETE = do_GET

    def status(self, name):
        data = self.server.files.get(name)
        return {
            "type": "DIRECTORY" if data is None else "FILE",
            "length": len(data or b""),
            "pathSuffix": name.rpartition("/")[2],
            "modificationTime": self.server.times.get(id(data), 0),
        }

    def json(self, value, status=200):
        self.answer(status, json.dumps(value).encode())


@contextmanager
def serving(handler, protocol):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"{protocol}://127.0.0.1:{server.server_port}"
        server.files, server.times, server.requests = {}, {}, []
        server.sent, server.clock, server.ranges, server.fault = 0, 0, True, lambda _: False
        server.handle_error = lambda *_: None  # a client may hang up
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
