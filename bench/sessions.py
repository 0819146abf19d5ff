"""The part that measures warm requests while many single sign-on sessions are being refreshed."""

import base64
import json
import os
import random
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode

from cryptography.hazmat.primitives.asymmetric import ec, utils
from cryptography.hazmat.primitives.hashes import SHA256
from notebooks import Browser
from report import Row
from rig import Bench, Ppce, rates_in_turn, wrk

SESSIONS = 2000
# ppce refreshes a token when a quarter of its lifetime is left, and so every five minutes.
LIFETIME = 400


def encode(data: bytes | dict[str, object]) -> str:
    raw = data if isinstance(data, bytes) else json.dumps(data).encode()
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


class Provider(ThreadingHTTPServer):
    """An identity provider that takes each sign-in for a new user's."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.key, self.refreshes = ec.generate_private_key(ec.SECP256R1()), 0
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def tokens(self, user: str, lifetime: int) -> dict[str, object]:
        """The nonce of a user's first sign-in serves as their subject, their code and their refresh token."""
        now = int(time.time())
        claims = {
            "iss": self.url,
            "aud": "ppce",
            "sub": user,
            "nonce": user,
            "iat": now,
            "exp": now + LIFETIME,
        }
        text = f"{encode({'alg': 'ES256'})}.{encode(claims)}"
        r, s = utils.decode_dss_signature(self.key.sign(text.encode(), ec.ECDSA(SHA256())))
        signed = f"{text}.{encode(r.to_bytes(32) + s.to_bytes(32))}"
        return {"access_token": "a", "expires_in": lifetime, "refresh_token": user, "id_token": signed}


class Handler(BaseHTTPRequestHandler):
    server: Provider

    def do_GET(self) -> None:
        page, _, query = self.path.partition("?")
        if page == "/authorize":
            asked = dict(parse_qsl(query))
            back = urlencode({"code": asked["nonce"], "state": asked["state"]})
            self.send_response(303)
            self.send_header("Location", f"{asked['redirect_uri']}?{back}")
            self.end_headers()
        elif page == "/keys":
            point = self.server.key.public_key().public_numbers()
            x, y = (encode(number.to_bytes(32)) for number in [point.x, point.y])
            self.reply({"keys": [{"kty": "EC", "crv": "P-256", "x": x, "y": y}]})
        else:
            pages = {"issuer": "", "authorization_endpoint": "/authorize", "token_endpoint": "/token"}
            self.reply({name: self.server.url + it for name, it in {**pages, "jwks_uri": "/keys"}.items()})

    def do_POST(self) -> None:
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        if "code" in form:
            # The first tokens expire at all times, as if their users had arrived one by one.
            self.reply(self.server.tokens(form["code"], random.randint(5, LIFETIME)))
        else:
            self.server.refreshes += 1
            self.reply(self.server.tokens(form["refresh_token"], LIFETIME))

    def reply(self, body: dict[str, object]) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_: object) -> None:
        pass


def sign_in(ppce: Ppce) -> list[str]:
    """Returns the headers of a new user's browser."""
    browser, host = Browser(), f"app.localhost:{ppce.port}"
    if browser.go(f"http://{host}/") != "hello\n":
        raise RuntimeError(f"signing in has led to {browser.url}")
    return [f"Host: {host}", f"Cookie: {'; '.join(browser.cookies[host].values())}"]


def load_alone(ppce: Ppce, other: Ppce, headers: list[str], seconds: int) -> float:
    """The other server is paused meanwhile, so that its refreshes take no time from this one."""
    os.kill(other.pid, signal.SIGSTOP)
    try:
        return wrk(ppce.port, headers, 32, seconds)
    finally:
        os.kill(other.pid, signal.SIGCONT)


def sessions(bench: Bench) -> Iterator[Row]:
    with ExitStack() as stack:
        provider = stack.enter_context(Provider())
        stack.callback(provider.shutdown)
        policy = f'fair_rate = 0\n[oidc]\nissuer = "{provider.url}"\nclient_id = "ppce"'
        one, crowd = (
            stack.enter_context(bench.ppce(0, policy).serving(command=[bench.tiny], per="class"))
            for _ in range(2)
        )
        headers = [sign_in(crowd) for _ in range(SESSIONS)]
        before = provider.refreshes
        loads = [partial(load_alone, crowd, one, headers[0]), partial(load_alone, one, crowd, sign_in(one))]
        ours, peer = rates_in_turn(bench, *loads)
        if (refreshes := provider.refreshes - before) < 10:
            raise RuntimeError(f"only {refreshes} sessions were refreshed")
    path = f"Warm requests a second among {SESSIONS:,} sessions"
    yield Row(path, f"{ours:,.0f}", f"one {peer:,.0f}", ours / peer, 0.9, higher_is_better=True)
