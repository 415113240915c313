"""Images as clients send them, and a host on loopback that serves some."""

import base64
import contextlib
import http.server
import io
import struct
import threading
import zlib


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def b64(content):
    return base64.b64encode(content if isinstance(content, bytes) else saved(content)).decode()


def data_url(content):
    return f"data:image/png;base64,{b64(content)}"


def part(given):
    """Of chat completions. A string is a URL."""
    return {"type": "image_url", "image_url": {"url": given if isinstance(given, str) else data_url(given)}}


def block(image):
    """Of Anthropic's Messages."""
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": b64(image)}}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def black_png(width, height):
    """A sound file with one bit for each pixel, made without holding them."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    packer, row = zlib.compressobj(), bytes(1 + (width + 7) // 8)
    data = b"".join([*(packer.compress(row) for _ in range(height)), packer.flush()])
    header = struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")


class Host(http.server.ThreadingHTTPServer):
    """`routes` has, for each path, its content, where it redirects to, or a function of the handler."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.routes, self.asked, self.connections = {}, [], 0

    def url(self, path, name="127.0.0.1"):
        return f"http://{name}:{self.server_port}{path}"

    def verify_request(self, *_):
        self.connections += 1
        return True


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, dict(self.headers)))
        route = self.server.routes.get(self.path)
        if callable(route):
            with contextlib.suppress(OSError):
                route(self)
            return
        self.send_response({bytes: 200, str: 302}.get(type(route), 404))
        if isinstance(route, str):
            self.send_header("Location", route)
        self.end_headers()
        if isinstance(route, bytes):
            self.wfile.write(route)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def hosting():
    with Host() as host:
        thread = threading.Thread(target=host.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield host
        finally:
            host.shutdown()
            thread.join()
