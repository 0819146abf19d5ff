"""Identity providers on loopback: a real one, and one that says whatever a test wants."""

import base64
import hmac
import json
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote_plus, urlencode, urlsplit

import playwright
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils
from harness import ROOT, fetch, free_port, running

SECRET = "a secret: 100%"
AUDIENCE = "https://ppce.example/"


def encode(data):
    return (
        base64.urlsafe_b64encode(data if isinstance(data, bytes) else json.dumps(data).encode())
        .decode()
        .rstrip("=")
    )


def new_key():
    return ec.generate_private_key(ec.SECP256R1())


def jwt(claims, key, **header):
    """`key` is an EC key, a shared secret, or None."""
    algorithm = "none" if key is None else "HS256" if isinstance(key, bytes) else "ES256"
    text = f"{encode({'alg': algorithm, **header})}.{encode(claims)}"
    if algorithm == "ES256":
        pair = utils.decode_dss_signature(key.sign(text.encode(), ec.ECDSA(hashes.SHA256())))
        return f"{text}.{encode(b''.join(number.to_bytes(32) for number in pair))}"
    return f"{text}.{encode(hmac.digest(key, text.encode(), 'sha256') if key else b'')}"


class Provider(ExitStack):
    """The npm package oidc-provider."""

    def __init__(self):
        super().__init__()
        self.port = free_port()
        self.issuer = f"http://127.0.0.1:{self.port}"
        # Debian 12 and Ubuntu 24.04 have Node 18, which is too old for it.
        node = Path(playwright.__file__).with_name("driver") / "node"
        library = ROOT / ".tools/node/node_modules/oidc-provider/lib/index.js"
        self.process = self.enter_context(
            running([node, ROOT / "tests/provider.cjs", library, str(self.port)], self.port)
        )

    def steer(self, **change):
        return fetch(self.port, "/steer", "POST", json.dumps(change)).json

    def settings(self, ppce, **more):
        (ppce.folder / "oidc.secret").write_text(SECRET + "\n")
        return {"issuer": self.issuer, "client_id": "ppce", "client_secret_file": "oidc.secret", **more}

    def access_token(self, audience=AUDIENCE):
        basic = base64.b64encode(f"robot:{quote_plus(SECRET)}".encode()).decode()
        headers = {"Authorization": f"Basic {basic}", "Content-Type": "application/x-www-form-urlencoded"}
        body = urlencode({"grant_type": "client_credentials", "resource": audience})
        return fetch(self.port, "/token", "POST", body, headers).json["access_token"]


class Mock(ThreadingHTTPServer):
    """Answers each request with what `answer` returns: a status, a body, and perhaps headers."""

    daemon_threads = True

    def __init__(self, answer=None):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(handler):
                handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
                status, body, *headers = self.answer(handler)
                body = body if isinstance(body, bytes) else json.dumps(body).encode()
                handler.send_response(status)
                for name, value in {"Content-Length": len(body), **dict(*headers)}.items():
                    handler.send_header(name, str(value))
                handler.end_headers()
                handler.wfile.write(body)

            do_POST = do_HEAD = do_GET

            def log_message(*_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.answer = answer or self.answer
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}"
        threading.Thread(target=self.serve_forever, args=[0.02]).start()

    def handle_error(self, *_):
        pass

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Forger(Mock):
    """A provider that is right until a test changes `claims`, `signer` or `pages`."""

    SHARED = b"a shared secret of thirty-two bytes"

    def __init__(self):
        super().__init__()
        self.key = self.signer = new_key()
        self.claims, self.pages, self.delay = {}, {}, 0

    def token(self, **claims):
        usual = {
            "iss": self.url,
            "sub": "1",
            "aud": "ppce",
            "iat": int(time.time()),
            "exp": int(time.time()) + 300,
        }
        return jwt({**usual, "preferred_username": "carol", **claims, **self.claims}, self.signer)

    def answer(self, request):
        time.sleep(self.delay)
        url, point = urlsplit(request.path), self.key.public_key().public_numbers()
        query, page = dict(parse_qsl(url.query)), url.path.rsplit("/", 1)[1]
        if page == "authorize":
            self.nonce = query["nonce"]
            return (
                303,
                b"",
                {"Location": query["redirect_uri"] + "?" + urlencode({"code": "c", "state": query["state"]})},
            )
        places = {
            "authorization_endpoint": "authorize",
            "token_endpoint": "token",
            "jwks_uri": "keys",
            "userinfo_endpoint": "me",
        }
        key = {
            "kty": "EC",
            "crv": "P-256",
            "x": encode(point.x.to_bytes(32)),
            "y": encode(point.y.to_bytes(32)),
        }
        usual = {
            "openid-configuration": lambda: {
                "issuer": self.url,
                **{it: f"{self.url}/{places[it]}" for it in places},
            },
            "keys": lambda: {"keys": [{"kty": "new"}, {"kty": "oct", "k": encode(self.SHARED)}, key]},
            "token": lambda: {"access_token": "a", "id_token": self.token(nonce=self.nonce)},
            "me": lambda: {"sub": "1"},
        }[page]()
        changed = self.pages.get(page, {})
        return changed if isinstance(changed, tuple) else (200, usual | changed)
