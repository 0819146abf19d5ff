"""Certificates, the way from HTTP to HTTPS, and proxies at which TLS ends."""

import hashlib
import ssl
import subprocess
import sys
from contextlib import closing

import pytest
from certificates import Authority, key_text, names_in, shown
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa
from harness import IS_ROOT, NAVIGATE, PASSWORD, Jar, asking, fetch, hello, probe, program, until
from providers import new_key
from websocket import create_connection

LOCAL = {"self_signed": True}


def with_files(ppce, apps, **tls):
    authority = Authority(ppce.folder)
    ppce.authority = authority.file
    ppce.serve(apps, tls={**authority.issue(), **tls})
    return authority


@pytest.mark.both_relays
def test_a_local_authority_follows_the_apps_and_outlasts_a_restart(ppce):
    ppce.serve({"app": probe()}, tls=LOCAL)
    answer, trusted = ppce.ask("app"), ppce.authority.read_bytes()
    assert (
        answer.received("X-Forwarded-Proto") == ["https"]
        and "Strict-Transport-Security" not in answer.headers
    )
    ppce.run("app", "add", "late", "--unikernel", "builtin:hello")
    assert names_in(until(lambda: shown(ppce, "late"))) == ["app.localhost", "late.localhost", "localhost"]
    ppce.stop()
    assert ppce.start("serve").ask("late").text == "hello 1" and ppce.authority.read_bytes() == trusted


@pytest.mark.both_relays
def test_changed_files_are_taken_up_and_broken_ones_are_not(ppce):
    authority = with_files(ppce, {"app": hello()})
    kept = ppce.connect("app")
    assert shown(ppce) == authority.last
    for key in [rsa.generate_private_key(65537, 2048), ed25519.Ed25519PrivateKey.generate(), new_key()]:
        files = authority.issue(key=key)
        until(lambda: shown(ppce) == authority.last)
        context = ssl.create_default_context(cafile=authority.file)
        context.maximum_version = ssl.TLSVersion.TLSv1_2
        ppce.scheme = "http"
        assert context.wrap_socket(ppce.dial(), server_hostname="localhost").version() == "TLSv1.2"
        ppce.scheme = "https"
    files["key"].write_bytes(key_text(new_key(), serialization.PrivateFormat.TraditionalOpenSSL))
    until(lambda: ppce.log().endswith("the key is not that of the first certificate\n"))
    assert shown(ppce) == authority.last and ppce.ask("app", over=kept).status == 200
    assert ppce.ask(None, "/readyz").status == 200
    authority.issue(days=-1)
    until(lambda: "has expired" in ppce.log())


def test_cookies_are_for_one_host_and_for_tls_alone(ppce):
    with_files(ppce, {"app": probe()})
    jar = Jar(ppce)
    jar.go(ppce.url("app"))
    cookies = jar.step(jar.url, {"name": "alice", "password": PASSWORD}).headers.get_all("Set-Cookie")
    assert cookies and all(it.startswith("__Host-ppce_") and "; Secure" in it for it in cookies)
    answer = jar.go(ppce.url("app", asking(headers=["Strict-Transport-Security: max-age=0"])))
    assert answer.headers.get_all("Strict-Transport-Security") == ["max-age=31536000"]
    assert answer.received("Cookie") == []
    planted = {"Cookie": jar.cookie("app")["Cookie"].replace("__Host-", "")}
    assert ppce.ask("app", user=None, headers=planted).status == 401
    downgraded = {**jar.cookie("app"), "Origin": f"http://{ppce.host('app')}"}
    assert ppce.ask("app", user=None, method="POST", headers=downgraded).status == 403


@pytest.mark.both_relays
def test_plain_http_is_only_ever_redirected(ppce):
    with_files(ppce, {"app": probe()}, redirect="127.0.0.1:0")
    plain = ppce.logged_port("redirects")
    for port, host, expected in [
        (plain, f"app.localhost:{plain}", ppce.url("app", "/a?b")),
        (plain, "app.localhost", "https://app.localhost/a?b"),
        (ppce.port, ppce.host(None), ppce.url(None, "/a?b")),
    ]:
        answer = fetch(port, "/a?b", "POST", b"x", {**ppce.headers("app", "alice"), "Host": host})
        assert (answer.status, answer.headers["Location"]) == (308, expected)
    assert fetch(plain, "/", headers={"Host": "evil.example"}).status == 404 and ppce.ps() == []


@pytest.mark.both_relays
def test_large_bodies_and_websockets_pass_over_tls(ppce):
    ppce.serve({"app": probe(), "ws": {"command": [sys.executable, "sockets.py"], "dir": "apps"}}, tls=LOCAL)
    body = bytes(range(256)) * 80_000
    assert ppce.ask("app", method="PUT", body=body).json["sha256"] == hashlib.sha256(body).hexdigest()
    assert len(ppce.ask("app", "/download?mib=30").body) == 30 << 20
    bearer = {"Authorization": f"Bearer {ppce.tokens['alice']}"}
    # The client of `websockets` uses a TLS socket from two threads at once, and now and then hangs.
    options = {"socket": ppce.dial("ws"), "header": bearer, "subprotocols": ["second"]}
    with closing(create_connection(f"ws://{ppce.host('ws')}/", **options)) as websocket:
        websocket.send_binary(body)
        assert websocket.recv() == body


def test_no_app_sees_the_key(ppce):
    files = Authority(ppce.folder / "apps").issue()
    ppce.authority = ppce.folder / "apps/authority.pem"
    ppce.serve({"app": probe()}, tls=files)
    names = ppce.inside("result = os.listdir()")
    assert "site.pem" in names and "site.key" not in names
    (ppce.folder / "apps/secret").write_text("x")
    ppce.configure(
        {"app": probe()},
        tls=files,
        registries={"a.example": {"username": "a", "password_file": "apps/secret"}},
    )
    ppce.run("reload")
    assert not {"secret", "site.key"} & set(ppce.inside("result = os.listdir()"))


def test_a_key_that_is_renewed_by_moving_a_link_stays_unseen(ppce):
    """As certbot does it."""
    (archive := ppce.folder / "archive").mkdir()
    authority, live = Authority(archive), {it: ppce.folder / it for it in ["certificate", "key"]}

    def renew(stem):
        for name, file in authority.issue(stem=stem).items():
            live[name].unlink(True)
            live[name].symlink_to(file)

    renew("first")
    ppce.authority = authority.file
    ppce.configure({"app": probe(mounts=["archive"])}, tls=live)
    assert "its successor would show" in ppce.run("check", status=2).stderr
    ppce.serve({"app": probe()}, tls=live)
    renew("second")
    until(lambda: shown(ppce) == authority.last)
    ppce.run("reload")


def test_check_reads_files_with_a_byte_order_mark_and_warns_of_a_useless_certificate(ppce):
    files = Authority(ppce.folder).issue(["*.localhost"], days=-1)
    for file in files.values():
        file.write_text(file.read_text(), "utf-8-sig")
        file.chmod(0o600)
    ppce.configure({"app": hello()}, tls=files)
    assert ppce.run("check").stderr.splitlines()[-3:-1] == [
        "warning: the certificate is not for localhost",
        "warning: the certificate has expired",
    ]


def test_passwords_are_not_taken_in_the_clear_from_elsewhere(unprivileged):
    """In a network namespace of its own, which has an address that is not loopback."""
    ppce = unprivileged
    ppce.configure({}, listen="0.0.0.0:8080")
    ppce.add_user("alice")
    inner = f'{program("ip")} link set lo up && {program("ip")} address add 192.0.2.1 dev lo && exec "$@"'
    ppce.start("serve", wrapper=[program("unshare"), "--map-root-user", "--net", "sh", "-c", inner, "sh"])
    inside = [
        program("nsenter"),
        *["--preserve-credentials", "--user"] * (not IS_ROOT),
        "--net",
        "--target",
        str(ppce.process.pid),
    ]

    def curl(address, *words):
        command = [
            *inside,
            "curl",
            "-si",
            "--noproxy",
            "*",
            "-H",
            "Host: localhost",
            *words,
            f"http://{address}:8080/login",
        ]
        return subprocess.check_output(command, text=True)

    form = [
        "-d",
        f"name=alice&password={PASSWORD}",
        "-H",
        "X-Forwarded-Proto: https",
        "-H",
        "X-Forwarded-For: 127.0.0.1",
    ]
    assert "ppce_session" in curl("127.0.0.1", *form)
    for answer in [curl("192.0.2.1"), curl("192.0.2.1", *form)]:
        assert (
            " 403 " in answer
            and "trusted_proxies" in answer
            and "ppce_session" not in answer
            and "<form" not in answer
        )
    ppce.configure({}, listen="0.0.0.0:8080", trusted_proxies=["192.0.2.0/24"])
    ppce.run("reload")
    assert "__Host-ppce_session" in curl("192.0.2.1", *form)


def test_a_trusted_proxy_names_the_client_and_its_scheme(ppce):
    ppce.serve({"app": probe()}, trusted_proxies=["127.0.0.1", "10.0.0.0/8"])
    answer = ppce.ask("app", headers={"X-Forwarded-For": "203.0.113.9, 198.51.100.7, 10.1.2.3"})
    assert (answer.received("X-Forwarded-For"), answer.received("X-Forwarded-Proto")) == (
        ["198.51.100.7"],
        ["https"],
    )
    assert ppce.ask("app", user=None, headers=NAVIGATE).headers["Location"].startswith("https://")
    clear = {"X-Forwarded-For": "198.51.100.7", "X-Forwarded-Proto": "http"}
    assert ppce.ask(None, "/login", None, headers=clear).status == 403


def test_wrong_settings_are_named(ppce):
    authority = Authority(ppce.folder)
    files, other = authority.issue(), authority.issue(stem="other")
    for top, message in [
        ({"tls": {}}, "self_signed = true"),
        ({"tls": {**files, **LOCAL}}, "two sources"),
        ({"tls": {**files, "key": other["key"]}}, "not that of the first certificate"),
        ({"tls": {**files, "key": files["certificate"]}}, "not in PEM"),
        ({"tls": {**files, "certificate": "missing"}}, "cannot read"),
        ({"tls": {"acme": "https://ca.invalid"}}, "no way to see"),
        ({"trusted_proxies": ["10.0.0.1:80"]}, "not an address or a network"),
        ({"trusted_proxies": ["10.0.0.1"], "relay": "private"}, "many users' requests over one connection"),
    ]:
        ppce.configure({}, **top)
        assert all(message in ppce.run(command, status=2).stderr for command in ["check", "serve"])
    ppce.serve({}).configure({}, tls=LOCAL)
    assert "cannot change while ppce runs" in ppce.run("reload", status=2).stderr
