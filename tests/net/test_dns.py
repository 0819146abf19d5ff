"""The name server, and the spares that look-ups start. All queries go to loopback."""

import random
import re
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import pytest
from harness import IS_ROOT, closes, hello, probe, program, until

DOMAIN = "apps.example"
ADDRESSES = ["127.0.0.1", "2001:db8::1"]
NOERROR, FORMERR, SERVFAIL, NOTIMP, REFUSED = 0, 1, 2, 4, 5
OPT = b"\0" + struct.pack(">HHIH", 41, 1232, 0, 0)


def configure(ppce, apps, listen="127.0.0.1", **dns):
    ppce.configure(apps, listen=f"{listen}:0", domain=DOMAIN, dns={"listen": f"{listen}:0", **dns})


def serve(ppce, apps, wrapper=(), **more):
    configure(ppce, apps, **more)
    ppce.add_user("alice")
    ppce.add_user("bob")
    host, port = re.search(r"DNS is at (\S+):(\d+)", ppce.start("serve", wrapper=wrapper).log()).groups()
    ppce.dns = host, int(port)
    return ppce


def dig(server, name, *words, tool="dig"):
    """The status, the flags, and the records of each section without their class."""
    command = [program(tool), f"@{server[0]}", "-p", str(server[1]), name, *words]
    text = subprocess.check_output(command, text=True, timeout=60)
    sections = re.findall(r";; (ANSWER|AUTHORITY|ADDITIONAL) SECTION:\n((?:.+\n)+)", text)
    found = {
        title: [" ".join(line.split()).replace(" IN ", " ") for line in body.splitlines()]
        for title, body in sections
    }
    flags = re.search(r";; [fF]lags: ([a-z ]*);", text)[1].split()
    return {"status": re.search(r"status: (\w+)", text)[1], "flags": flags, "text": text, **found}


def query(name=f"app.{DOMAIN}", flags=0, questions=1, extra=(), number=7):
    labels = name.encode().split(b".") if isinstance(name, str) else name
    question = b"".join(bytes([len(label)]) + label for label in labels) + b"\0\0\1\0\1"
    return (
        struct.pack(">6H", number, flags, questions, 0, 0, len(extra))
        + question * questions
        + b"".join(extra)
    )


@contextmanager
def udp(server, source="127.0.0.1"):
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.settimeout(10)
        client.bind((source, 0))
        client.connect(server)
        yield client


def code(server, message):
    with udp(server) as client:
        client.send(message)
        return client.recv(4096)[3] & 15


@contextmanager
def unbound(folder, *servers):
    """A resolver that asks only these, for any name."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    stubs = "".join(f"stub-addr: {host}@{port}\n" for host, port in servers)
    (file := folder / "unbound.conf").write_text(f"""
        server:
            interface: 127.0.0.1@{port}
            do-ip6: no
            do-not-query-localhost: no
            use-caps-for-id: yes
            module-config: iterator
            username: ""
            chroot: ""
            pidfile: ""
            use-syslog: no
        stub-zone:
            name: {DOMAIN}
            {stubs}
        stub-zone:
            name: .
            {stubs}""")
    with subprocess.Popen([program("unbound"), "-d", "-c", file]) as process:
        try:
            until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
            yield "127.0.0.1", port
        finally:
            process.kill()


def curl(ppce, resolver):
    [record] = dig(resolver, f"app.{DOMAIN}")["ANSWER"]
    route = ["--noproxy", "*", "--resolve", f"{ppce.host('app')}:{record.split()[-1]}"]
    return subprocess.check_output([program("curl"), "-sSf", *route, ppce.url("app")], text=True, timeout=60)


@pytest.mark.parametrize("transport", ["+notcp", "+tcp"])
@pytest.mark.parametrize("tool", ["dig", "kdig"])
def test_it_answers_for_its_domain_and_for_no_other(ppce, tool, transport):
    apps = {"app": hello(), "deep": hello(host=f"a.b.{DOMAIN}"), "away": hello(host="away.example")}
    serve(ppce, apps, addresses=ADDRESSES, ttl="1 min")
    soa = [f"{DOMAIN}. 60 SOA {DOMAIN}. nobody.invalid. 1 3600 600 604800 60"]
    for name, kind, status, answer in [
        (f"app.{DOMAIN}", "A", "NOERROR", [f"app.{DOMAIN}. 60 A 127.0.0.1"]),
        (f"a.b.{DOMAIN}", "AAAA", "NOERROR", [f"a.b.{DOMAIN}. 60 AAAA 2001:db8::1"]),
        (DOMAIN, "A", "NOERROR", [f"{DOMAIN}. 60 A 127.0.0.1"]),
        (DOMAIN, "SOA", "NOERROR", soa),
        (DOMAIN, "NS", "NOERROR", [f"{DOMAIN}. 60 NS {DOMAIN}."]),
        *((f"app.{DOMAIN}", kind, "NOERROR", None) for kind in ["MX", "NS", "SOA", "TYPE65"]),
        (f"b.{DOMAIN}", "A", "NOERROR", None),
        *((f"{name}.{DOMAIN}", "A", "NXDOMAIN", None) for name in ["deep", "x.app", "*", r"a\.b"]),
        *((name, "A", "REFUSED", None) for name in ["away.example", "example", f"my{DOMAIN}", "."]),
    ]:
        got, ours = dig(ppce.dns, name, kind, transport, tool=tool), status != "REFUSED"
        assert (got["status"], got.get("ANSWER")) == (status, answer), got["text"]
        assert got.get("AUTHORITY") == (soa if ours and not answer else None), got["text"]
        assert got["flags"] == ["qr", *["aa"] * ours, "rd"] and "WARNING: M" not in got["text"]
    assert dig(ppce.dns, DOMAIN, "TXT", "CH", transport, tool=tool)["status"] == "REFUSED"


def test_letter_case_edns_and_truncation(ppce):
    servers = {f"ns1.{DOMAIN}": ["192.0.2.1"], "ns.elsewhere.example": []}
    serve(ppce, {"app": hello()}, addresses=[f"2001:db8::{n}" for n in range(1, 31)], nameservers=servers)
    got = dig(ppce.dns, "aPp.APPS.example", "AAAA", "+dnssec", "+ednsopt=100", "+ignore")
    assert len(got["ANSWER"]) == 30 and got["ANSWER"][0].startswith("aPp.APPS.example. 5 ")
    assert "EDNS: version: 0, flags: do; udp: 1232" in got["text"] and "OPT=100" not in got["text"]
    for small in ["+noedns", "+bufsize=600"]:
        got = dig(ppce.dns, f"app.{DOMAIN}", "AAAA", small, "+ignore")
        assert "tc" in got["flags"] and "ANSWER" not in got and ("EDNS" in got["text"]) == ("size" in small)
        assert len(dig(ppce.dns, f"app.{DOMAIN}", "AAAA", small)["ANSWER"]) == 30
    assert dig(ppce.dns, DOMAIN, "+edns=1", "+noednsnegotiation")["status"] == "BADVERS"
    got = dig(ppce.dns, DOMAIN, "NS")
    assert len(got["ANSWER"]) == 2 and got["ADDITIONAL"] == [f"ns1.{DOMAIN}. 5 A 192.0.2.1"]
    assert dig(ppce.dns, f"ns1.{DOMAIN}")["ANSWER"] == got["ADDITIONAL"]
    transfer = [program("kdig"), f"@{ppce.dns[0]}", "-p", str(ppce.dns[1]), DOMAIN, "AXFR"]
    assert "REFUSED" in subprocess.run(transfer, capture_output=True, text=True, check=False).stderr


def test_malformed_messages_get_an_error_or_nothing(ppce):
    serve(ppce, {"app": hello()}, rate=1_000_000)
    loop = query()[:12] + b"\xc0\x0c\0\1\0\1"
    for message in [query(questions=0), query(questions=2), query(extra=[OPT, OPT]), query()[:-3], loop]:
        assert code(ppce.dns, message) == FORMERR
    assert code(ppce.dns, query(flags=5 << 11)) == NOTIMP
    assert code(ppce.dns, query([b"app.apps", b"example"])) == REFUSED
    chance = random.Random(1)
    with udp(ppce.dns) as client:
        for message in [b"", query()[:11], query(flags=1 << 15), query(number=8)]:
            client.send(message)
        assert client.recv(4096)[:2] == b"\0\x08"
        for _ in range(20_000):
            message = bytearray(query(extra=[OPT]) + chance.randbytes(chance.randrange(30)))
            for _ in range(chance.randrange(1, 5)):
                message[chance.randrange(3, len(message))] = chance.choice(
                    [0, 1, 2, 41, 0xC0, chance.randrange(256)]
                )
            client.send(message)
            assert client.recv(4096)[:2] == message[:2]


def test_over_tcp_queries_may_be_split_or_joined_and_silent_clients_keep_nobody_out(ppce):
    serve(ppce, {"app": hello()})
    with ExitStack() as stack:
        sources = [f"127.0.{n % 8}.1" for n in range(400)] + ["127.0.9.1"] * 65
        silent = [stack.enter_context(socket.create_connection(ppce.dns, 10, (it, 0))) for it in sources]
        client = stack.enter_context(socket.create_connection(ppce.dns, timeout=10))
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        framed = b"".join(struct.pack(">H", len(query())) + query(number=n) for n in range(3))
        for part in [framed[:1], framed[1:9], framed[9:]]:
            client.sendall(part)
        reader = client.makefile("rb")
        assert [reader.read(*struct.unpack(">H", reader.read(2)))[1] for _ in range(3)] == [0, 1, 2]
        assert closes(silent[0], 2) and closes(silent[400], 2) and not closes(silent[-1], 0.1)
        client.sendall(b"\xff\xff")
        assert closes(client, 5)


def test_a_flood_is_limited_and_a_true_client_still_gets_through(ppce):
    serve(ppce, {"app": hello()}, rate=2)
    with udp(ppce.dns) as flood, udp(ppce.dns, "127.0.1.1") as neighbour:
        for _ in range(150):
            flood.send(query())
        neighbour.send(query())
        assert not neighbour.recv(4096)[2] & 2
        flood.setblocking(False)
        answers = []
        with suppress(BlockingIOError):
            while True:
                answers.append(flood.recv(4096))
    slipped = [answer for answer in answers if answer[2] & 2]
    assert 2 <= len(answers) - len(slipped) < 20 and 30 < len(slipped) < 120
    assert {len(answer) for answer in slipped} == {len(query())}
    assert dig(ppce.dns, f"app.{DOMAIN}", "+tcp")["ANSWER"]


@pytest.mark.parametrize("every", ["0.0.0.0", "[::]"])
def test_an_answer_comes_from_the_address_that_was_asked(ppce, every):
    ppce.configure({}, domain=DOMAIN, dns={"listen": f"{every}:53", "addresses": ["192.0.2.1"]})
    script = """import subprocess, sys
subprocess.run([sys.argv[1], "link", "set", "lo", "up"], check=True)
with subprocess.Popen([sys.argv[2], "serve"], stdout=subprocess.PIPE) as server:
    server.stdout.readline()
    subprocess.run([sys.argv[3], "@127.0.0.5", "-b", "127.0.0.1", "+short", "+tries=1", sys.argv[4]])
    server.terminate()"""
    own_network = [program("unshare"), "--net", *["--map-root-user"] * (not IS_ROOT)]
    command = [*own_network, sys.executable, "-c", script, program("ip"), ppce.binary, program("dig"), DOMAIN]
    assert subprocess.check_output(command, timeout=60, **ppce.options()) == "192.0.2.1\n"


@pytest.mark.parametrize("per", ["request", "user"])
def test_a_look_up_starts_one_spare_however_many_there_are(ppce, per):
    apps = {"app": probe(per=per, env={"DELAY": "1"}), "other": hello(), "homes": probe(home=True)}
    serve(ppce, apps, rate=1_000_000)
    assert [code(ppce.dns, query(f"{it}{DOMAIN}")) for it in ["", "homes.", "nothing."]] == [0, 0, 3]
    assert not ppce.ps()
    assert {code(ppce.dns, query()) for _ in range(2000)} == {NOERROR}
    [spare] = until(lambda: ppce.ps(state="spare"))
    assert {code(ppce.dns, query()) for _ in range(100)} == {NOERROR}
    # What a running instance uses changes between two listings.
    [later] = ppce.ps()
    assert later == spare | {key: later[key] for key in ["memory", "cpu_seconds", "disk"]}
    assert (spare["app"], spare["user"], spare["label"]) == ("app", None, [])
    assert ppce.ask("app").instance == spare["id"]
    if per == "user":
        code(ppce.dns, query())
        assert code(ppce.dns, query(DOMAIN)) == NOERROR and len(ppce.ps()) == 1
    else:
        until(lambda: not ppce.ps())


def test_an_unclaimed_spare_ends_when_idle_and_no_answer_waits_for_a_start(ppce):
    stuck = probe(env={"DELAY": "999"}, start_timeout="10 min")
    serve(ppce, {"app": hello(idle="2s"), "stuck": stuck, "broken": {"command": ["false"]}}, rate=1_000_000)
    assert [code(ppce.dns, query(f"stuck.{DOMAIN}")) for _ in range(2)] == [NOERROR] * 2
    assert dig(ppce.dns, f"app.{DOMAIN}", "+tcp")["ANSWER"]
    until(lambda: [row["state"] for row in ppce.ps()] == ["spare", "starting"])
    until(lambda: not ppce.ps(app="app") and code(ppce.dns, query(f"broken.{DOMAIN}")) == NOERROR)
    until(lambda: code(ppce.dns, query(f"broken.{DOMAIN}")) or ppce.log().count("did not start") >= 3)
    assert {code(ppce.dns, query(f"broken.{DOMAIN}")) for _ in range(5000)} == {NOERROR}
    assert ppce.log().count("did not start") < 12


def test_unbound_resolves_through_it_and_curl_gets_the_page(ppce):
    serve(ppce, {"app": hello(allow=["anyone"])})
    with unbound(ppce.folder, ppce.dns) as resolver:
        assert dig(resolver, f"nothing.{DOMAIN}")["status"] == "NXDOMAIN" and not ppce.ps()
        assert dig(resolver, f"app.{DOMAIN}", "AAAA")["status"] == "NOERROR"
        until(lambda: ppce.ps(state="spare"))
        assert curl(ppce, resolver) == "hello 1"


def test_unbound_passes_over_a_node_that_is_full(install):
    apps = {"app": hello(allow=["anyone"], max_instances=1), "shared": hello(per="class", max_instances=1)}
    nodes = [serve(install(), apps, listen=address, ttl=0) for address in ["127.0.0.2", "127.0.0.3"]]
    for full, free in [nodes, nodes[::-1]]:
        held = full.ask("app").instance
        assert full.ask("shared").status == 200 and code(full.dns, query(f"shared.{DOMAIN}")) == NOERROR
        assert [code(node.dns, query()) for node in [full, free]] == [SERVFAIL, NOERROR]
        assert dig(full.dns, f"app.{DOMAIN}", "TXT")["status"] == "NOERROR"
        with unbound(full.folder, full.dns, free.dns) as resolver:
            answers = {dig(resolver, f"app.{DOMAIN}")["ANSWER"][0].split()[-1] for _ in range(10)}
            assert answers == {free.ip} and curl(free, resolver) == "hello 1"
        full.run("stop", held)
        assert code(full.dns, query()) == NOERROR


def test_a_node_that_is_out_of_descriptors_is_full_for_every_app(ppce):
    serve(ppce, {"app": hello(), "other": hello()}, [program("prlimit"), "--nofile=150"])
    assert ppce.ask("app").status == 200
    start = [ppce.binary, "start", "other"]
    until(lambda: subprocess.run(start, capture_output=True, check=False, **ppce.options()).returncode, 60)
    assert code(ppce.dns, query()) == SERVFAIL
    for row in ppce.ps(app="other")[:20]:
        ppce.run("stop", row["id"])
    until(lambda: code(ppce.dns, query()) == NOERROR)


def test_silent_tcp_clients_leave_room_for_http(ppce):
    raw = hello(tcp="127.0.0.1:0", allow=["anyone"], per="class")
    serve(ppce, {"app": hello(), "raw": raw}, [program("prlimit"), "--nofile=150"])
    with ExitStack() as stack:
        address = ppce.address_of("raw")
        for _ in range(60):
            with suppress(ConnectionResetError):
                stack.enter_context(socket.create_connection(address))
        until(lambda: code(ppce.dns, query(f"raw.{DOMAIN}")) == SERVFAIL)
        assert code(ppce.dns, query()) == NOERROR and ppce.ask("app").status == 200
    until(lambda: code(ppce.dns, query(f"raw.{DOMAIN}")) == NOERROR)


def test_names_follow_reloads_and_registrations(ppce):
    raw = hello(tcp="127.0.0.1:0", allow=["anyone"], max_per_user=1)
    serve(ppce, {"app": hello(), "raw": raw, "lost": {"command": ["no-such-program"]}})
    assert [code(ppce.dns, query(f"{it}.{DOMAIN}")) for it in ["raw", "lost"]] == [NOERROR, SERVFAIL]
    [spare] = until(lambda: ppce.ps(state="spare"))
    with socket.create_connection(ppce.address_of("raw")):
        until(lambda: ppce.ps(id=spare["id"], state="serving"))
        assert code(ppce.dns, query(f"raw.{DOMAIN}")) == SERVFAIL
    ppce.run("app", "add", "new", "--unikernel", "builtin:hello")
    configure(ppce, {}, addresses=["192.0.2.9"])
    assert "warning" not in ppce.run("reload").stderr
    assert dig(ppce.dns, f"new.{DOMAIN}")["ANSWER"][0].endswith(" 192.0.2.9")
    assert dig(ppce.dns, f"app.{DOMAIN}")["status"] == "NXDOMAIN"
    ppce.configure({}, domain=DOMAIN, dns={"listen": "127.0.0.2:0"})
    assert "`dns.listen` has changed" in ppce.run("reload").stderr
    ppce.configure({}, domain=DOMAIN)
    assert "`[dns]` is gone" in ppce.run("reload").stderr
    assert dig(ppce.dns, f"new.{DOMAIN}", "+tcp")["status"] == "REFUSED"


def test_wrong_settings_are_named(ppce):
    for dns, expected in [
        ({"listen": "0.0.0.0"}, "no address to answer with"),
        ({"addresses": ["192.0.2.1:80"]}, "with no port"),
        ({"adresses": []}, 'did you mean "addresses"'),
        ({"listen": "here"}, "dns.listen"),
        ({"listen": 5353, "nameservers": {"ns.localhost": []}}, "has no address"),
        ({"listen": 5353, "nameservers": {"ns.example": ["192.0.2.1"]}}, "is not in"),
        ({"listen": 5353, "nameservers": {"app.localhost": ["192.0.2.1"]}}, "is a name server"),
        ({"listen": 5353, "rate": 0}, "out of range"),
        ({"listen": 5353, "ttl": "5sss"}, "dns.ttl"),
        ({"listen": 5353, "nameservers": {"localhost": ["192.0.2.1"]}}, "own addresses"),
        ({"listen": 8080}, "has that port already"),
    ]:
        ppce.configure({"app": hello()}, listen="0.0.0.0:8080", dns=dns)
        assert expected in ppce.run("check", status=2).stderr, dns
    ppce.configure({}, dns={"listen": "192.0.2.1"})
    assert "no address to answer with" in ppce.run("check", status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as holder:
        ppce.configure({}, dns={"listen": holder.getsockname()[1]})
        assert "for DNS: Address already in use" in ppce.run("serve", status=1).stderr
