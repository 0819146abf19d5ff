"""Several nodes on loopback. test_cluster_faults.py breaks them."""

import hashlib
import http.client
import itertools
import os
import random
import select
import signal
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import pairwise

import pytest
from certificates import shown
from clinic import ABOUT, ALL, READS, Clinic
from core.test_releases import NOISY
from harness import UPGRADE, Jar, alive, closes, free_port, hello, probe, until
from net.test_acme import DOMAIN, Pebble
from net.test_dns import dig

# It owns no key, so it forwards all.
FRONT = {"capacity": 0}


def where(asked, **wanted):
    return [row["node"] for row in asked.ps(**wanted)]


def test_a_key_has_one_owner_and_any_node_reaches_it(nodes):
    a, b, c = nodes.open(
        {"app": hello(), "each": hello(per="request"), "all": hello(per="class")}, {}, {}, {}
    )
    users = nodes.enrol(30)
    with ThreadPoolExecutor(18) as pool:
        answers = list(
            pool.map(lambda it: (it[0], it[1].ask("app", user=it[0])), itertools.product(users, [*nodes] * 2))
        )
    for user in users:
        hers = [answer for name, answer in answers if name == user]
        assert len({it.instance for it in hers}) == 1
        assert sorted(it.text.strip() for it in hers) == [f"hello {number}" for number in range(1, 7)]
    assert len({node.ask("all", user=user).instance for node in nodes for user in users[:3]}) == 1
    assert len(where(b, app="app")) == 30 and set(where(c, app="app")) == {"a", "b", "c"}
    assert "NODE" in a.run("ps").stdout and "serving" in a.run("node", "list").stdout

    [theirs] = a.ps(app="app", node="c")[:1]
    assert [row["id"] for row in a.portal("/me/instances", theirs["user"]).json] == [theirs["id"]]
    assert a.portal(f"/me/instances/{theirs['id']}", "alice", "DELETE").status == 404
    a.run("stop", theirs["id"])
    assert not alive(theirs["pid"]) and a.ask("app", user=theirs["user"]).text.strip() == "hello 1"
    assert b.run("start", "app", "--user", "bob").stdout.strip() == c.ask("app", user="bob").instance
    page = a.ask(None, "/admin", "ada").text
    assert "<h2>Nodes</h2>" in page and "on c" in page
    assert "no node" in a.run("node", "drain", "z", status=1).stderr


def test_all_that_a_request_can_be_is_forwarded(nodes):
    front, back = nodes.add(**FRONT), nodes.add()
    for node in nodes:
        apps = {"app": probe(about=ABOUT, **READS), "each": probe(per="request", spares=0)}
        node.write(apps | {"raw": probe(per="class", allow=["anyone"], tcp="127.0.0.1:0")})
    nodes.open({})
    body = random.Random(1).randbytes(5 << 20)
    echo = front.ask("app", "/echo", method="POST", body=body, headers={"X-Ppce-User": "bob"})
    assert echo.json["sha256"] == hashlib.sha256(body).hexdigest() and echo.received("X-Ppce-User") == [
        "alice"
    ]
    assert where(front, app="app") == ["b"] and "probe is starting" in front.run("logs", echo.instance).stdout
    with front.stream("app", "/download?mib=100") as _unread:
        assert len(front.ask("app", "/download?mib=20").body) == 20 << 20
    with front.stream("app", "/socket", headers=UPGRADE) as stream:
        stream.sendall(b"ping")
        assert stream.recv(10) == b"ping"
    with front.stream("each", "/events"):
        assert where(back, app="each", state="serving") == ["a"]
    with socket.create_connection(front.address_of("raw"), timeout=30) as stream:
        stream.sendall(b"GET /unframed HTTP/1.0\r\n\r\n")
        stream.shutdown(socket.SHUT_WR)
        assert stream.makefile("rb").read().endswith(b"half") and where(back, app="raw") == ["b"]

    # One connection, whose pipe could be shared, for two users and for paths that name people.
    over = front.connect()
    asked = [("mia", "/"), ("mia", "/players/alice"), ("mia", "/players/bob"), ("tom", "/"), ("mia", "/")]
    served = [front.ask("app", path, user, over=over).instance for user, path in asked]
    assert len(set(served)) == 2 and served.count(served[3]) == 1
    assert front.ps(user="mia")[0]["label"] == ["training:alice", "training:bob"]
    assert [len(front.trail(it, user="mia")) for it in ["alice", "bob"]] == [1, 1]
    assert front.ask("app", "/players/bob", "tom", over=over).status == 403

    assert front.ask("app", "/unframed").text == "half"
    with pytest.raises((ConnectionError, http.client.IncompleteRead)):
        front.ask("app", "/unframed?die=1")
    until(lambda: not front.ps(user="alice", app="app"))
    holder = front.ps(user="mia")[0]["pid"]
    front.run("data", "erase", "alice")
    assert not alive(holder)


def test_warm_requests_ask_neither_etcd_nor_postgresql(nodes):
    front, back = nodes.open(
        {"app": hello(), "each": hello(per="request")}, FRONT | {"lease": "60s"}, {"lease": "60s"}
    )
    asked = list(itertools.product(nodes, ["app", "each"]))
    assert all(node.ask(app).status == 200 for node, app in asked)
    servers = [*nodes.etcd, nodes.postgres]
    try:
        for server in servers:
            server.signal_all(signal.SIGSTOP)
        assert all(node.ask(app).status == 200 for node, app in asked * 10)
    finally:
        for server in servers:
            server.signal_all(signal.SIGCONT)


def test_a_revocation_reaches_every_node(nodes):
    a, b, c = nodes.open({"app": probe(allow=["role:player"])}, FRONT, {}, FRONT | {"lease": "6s"})
    streams = [node.stream("app", "/events") for node in nodes]
    a.run("user", "set", "alice", "--no-roles")
    assert [node.ask("app").status for node in nodes] == [403] * 3 and all(closes(it, 1) for it in streams)
    streams = [node.stream("app", "/events", "bob") for node in nodes]
    a.sql('DELETE FROM tokens WHERE "user" = 2')
    assert all(closes(it, 2) for it in streams)

    # A node that cannot ask takes all to be revoked.
    a.run("user", "set", "alice", "--role", "player")
    stream = c.stream("app", "/events")
    try:
        nodes.postgres.signal_all(signal.SIGSTOP)
        assert closes(stream, 6)
    finally:
        nodes.postgres.signal_all(signal.SIGCONT)


def test_nodes_with_different_policies_never_both_serve(nodes):
    a, b, c = nodes.open({"app": probe()}, FRONT, FRONT, {})
    stream, [old] = b.stream("app", "/events"), a.ps(user="alice")
    stricter = {"app": probe(allow=["role:medic"])}
    for node in [a, b]:
        node.write(stricter, prepared=int(node is a))
    assert 'node "c"' in a.run("reload").stderr
    assert [node.ask("app").status for node in nodes] == [403, 403, 503]
    assert nodes.states() == {"a": "serving", "b": "serving", "c": "standby"}
    assert closes(stream, 1) and not alive(old["pid"]) and c.ask(None, "/readyz", None).status == 503
    assert c.portal("/me/data").status == 503
    late = nodes.add().write({"app": probe()})
    assert late.start("serve").ask("app").status == 503
    assert "it stands by" in late.run("reload", status=1).stderr and a.ask("app").status == 403
    late.stop()
    nodes.remove(late)
    c.write(stricter)
    assert [node.ask("app", user="mia").status for node in nodes.settled()] == [200] * 3

    # Until a node has let go of the old policy, the others do not serve under the new one.
    for node in nodes:
        node.write({"app": probe(), "each": hello(per="request")})
    with ThreadPoolExecutor() as pool:
        try:
            b.process.send_signal(signal.SIGSTOP)
            reloading = pool.submit(a.run, "reload")
            until(lambda: nodes.states()["b"] == "standby")
            waiting = pool.submit(a.ask, "each")
            time.sleep(0.7)
            assert not waiting.done()
        finally:
            b.process.send_signal(signal.SIGCONT)
        assert waiting.result().status == 200 and "warning" not in reloading.result().stderr


def test_an_instance_reads_nothing_while_the_nodes_disagree(nodes):
    a, b = nodes.open({"app": probe(**READS)}, {"lease": "60s"}, FRONT | {"lease": "60s"})
    # The app makes its read when it has the body.
    held = a.send("app", "/relay/data/sessions/alice/one", headers={"Content-Length": 1})
    until(lambda: a.ps(user="alice", state="serving"))
    for node in nodes:
        node.write({"other": hello()})
    with ThreadPoolExecutor() as pool:
        try:
            b.process.send_signal(signal.SIGSTOP)
            pool.submit(a.run, "reload")
            until(lambda: nodes.states()["b"] == "standby")
            held.sendall(b"x")
            assert not select.select([held], [], [], 1)[0]
        finally:
            b.process.send_signal(signal.SIGCONT)
    assert held.recv(12) == b"HTTP/1.1 200"


def test_a_node_serves_no_new_policy_before_the_others_know_of_it(nodes):
    a, _ = nodes.open({"app": hello()}, {"lease": "60s"}, {"lease": "60s"})
    a.write({"other": hello(per="request")})

    def is_held():
        with a.send("other", "/") as stream:
            is_answered = select.select([stream], [], [], 1)[0]
            assert not is_answered or stream.recv(12) == b"HTTP/1.1 404"
            return not is_answered

    try:
        nodes.etcd[0].signal_all(signal.SIGSTOP)
        a.process.send_signal(signal.SIGHUP)
        until(is_held)
    finally:
        nodes.etcd[0].signal_all(signal.SIGCONT)


def test_a_reload_reaches_each_node_though_the_policy_is_the_same(nodes):
    a, b = nodes.open({"app": hello()}, {}, {})
    b.write(log="json")
    assert 'node "b": `log` has changed' in a.run("reload").stderr


def test_a_node_that_is_slow_to_read_a_new_policy_keeps_no_stream_meanwhile(nodes):
    a, b = nodes.open({"app": probe()}, FRONT | {"lease": "6s"}, {"lease": "6s"})
    stream, file, slow = b.stream("app", "/events"), b.folder / "ppce.toml", b.folder / "slow"
    stricter = {"app": probe(allow=["role:medic"])}
    os.mkfifo(slow)
    file.unlink()
    os.link(slow, file)
    with ThreadPoolExecutor() as pool, open(slow, "r+b", buffering=0):
        pool.submit(a.write(stricter).run, "reload")
        assert closes(stream, 15)
        b.write(stricter)
    assert nodes.settled()[1].ask("app").status == 403


def test_the_owner_cuts_a_stream_that_another_node_does_not(nodes):
    front, back = nodes.open({"app": probe()}, FRONT | {"lease": "60s"}, {"lease": "60s"})
    with front.stream("app", "/events"):
        try:
            front.process.send_signal(signal.SIGSTOP)
            back.run("token", "revoke", back.tokens["alice"])
            until(lambda: back.ps(user="alice", state="idle"), 5)
        finally:
            front.process.send_signal(signal.SIGCONT)


def test_a_node_that_loses_its_lease_lets_go_of_backends(nodes, echo):
    [a] = nodes.open({"app": {"backends": []}}, {})
    echo.answer = lambda _: b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n"
    a.portal(f"/apps/app/backends/{echo.address}", "ada", "PUT", {"level": "internal", "lease": "1h"})
    stream, peer = a.stream("app", "/"), a.listing("node", "list")[0]["peer"].encode()
    [lease] = [lease for record, lease in nodes.etcd[0].entries().values() if peer in record]
    nodes.etcd[0].ask("lease/revoke", ID=lease)
    assert closes(stream, 5)
    assert nodes.settled()[0].portal("/apps/app/backends", "ada").json == []


def test_the_first_node_refuses_a_policy_that_lowers_records(nodes):
    [a] = nodes.open({}, {})
    a.stop()
    a.policy["collections"]["reports"]["label"] = []
    assert "reports" in a.write().run("serve", status=2).stderr


def test_instances_of_a_level_run_only_under_a_ceiling_that_has_it(nodes):
    apps = {"app": hello(), "each": probe(per="request", spares=0)}
    low, high = nodes.open(apps, {"ceiling": "internal"}, {})
    high.run("node", "drain")
    assert nodes.states() == {"a": "serving", "b": "draining"}
    assert low.ask("app").status == 200 and [low.ask(app, user="tom").status for app in apps] == [503] * 2
    low.run("node", "resume", "b")
    until(lambda: low.ask("app", user="tom").status == 200)
    with low.stream("each", "/events", "tom"), low.stream("each", "/events", "alice"):
        assert where(low, user="tom") == ["b", "b"] and where(low, user="alice") == ["a", "a"]
    low.run("user", "set", "alice", "--level", "secret")
    assert not where(low, user="alice")
    assert low.ask("app").status == 200 and where(low, user="alice") == ["b"]


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_home_stays_on_its_node_or_in_the_shared_folder(nodes, install, is_shared):
    shared = install().folder
    settings = {"shared": str(shared)} if is_shared else {}
    a, b = nodes.open({"app": probe(home=True, env={"SAVE": "1"})}, settings, settings)
    a.inside("open(os.path.expanduser('~/note'), 'w').write('hers')")
    [before] = a.ps(user="alice")
    said = a.run("node", "drain", before["node"]).stderr
    assert ("it keeps 1 instance" in said) != is_shared
    if not is_shared:
        a.run("stop", before["id"])
        # It returns once the node has given her key back.
        a.run("node", "drain", before["node"])
    # The old instance saves a file a second after it is told to end.
    assert {"note", "saved"} <= set(b.inside("result = os.listdir(os.path.expanduser('~'))"))
    assert (where(a, user="alice") != [before["node"]]) == is_shared
    assert a.listing("home", "list")[0]["node"] == (None if is_shared else before["node"])

    owner = next(node for node in nodes if node.name == before["node"])
    owner.stop()
    if is_shared:
        owner.cluster["shared"] = str(install().folder)
        assert "not the cluster's shared folder" in owner.write().run("serve", status=2).stderr
        owner.cluster |= settings
    else:
        [other] = [node for node in nodes if node is not owner]
        assert "homes on node" in other.run("backup", "file").stderr
        assert "lacks the homes" in install(kind=Clinic).write().run("restore", other.folder / "file").stderr
        assert "1 of node" in other.run("home", "adopt", owner.name, status=1).stderr
        subprocess.run(["cp", "-a", owner.folder / "state/homes", other.folder / "state"], check=True)
        other.run("home", "adopt", owner.name)
        assert other.inside("result = open(os.path.expanduser('~/note')).read()") == "hers"
    owner.cluster["database"] = nodes.postgres.new_database()
    assert "are of another database" in owner.write().run("serve", status=2).stderr


def test_nodes_restart_one_at_a_time_and_no_request_fails(nodes):
    nodes.open({"app": probe(), "count": hello()}, {}, {}, {})
    users, done, served = ["alice", "bob", "tom", "mia"], threading.Event(), []
    # As a balancer would, it goes by /readyz.
    ready, turns = set(range(3)), [threading.Semaphore(len(users)) for _ in nodes]

    def work(user):
        for number in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            with turns[number % 3]:
                if number % 3 in ready:
                    for app in ["app", "count"]:
                        answer = nodes[number % 3].ask(app, "/echo?sleep=0.02", user, "POST", b"once")
                        assert answer.status == 200, answer.text
                    served.append(user)

    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(work, user) for user in users]
        try:
            for number, node in enumerate(nodes):
                until(lambda: set(served) == set(users) or any(it.done() for it in workers))
                # The last has only SIGTERM, and hands its keys over by itself.
                if number < 2:
                    nodes[2 * number].run("node", "drain", node.name, "--wait", "200ms")
                    assert node.ask(None, "/readyz", None).status == 503 and not where(node, node=node.name)
                ready.remove(number)
                assert all(turns[number].acquire(timeout=60) for _ in users)
                turns[number].release(len(users))
                node.stop()
                node.start("serve")
                ready.add(number)
                served.clear()
        finally:
            done.set()
        assert [it.result() for it in workers] == [None] * 4


def test_a_node_that_loses_its_lease_ends_its_instances_and_joins_again(nodes):
    [a] = nodes.open({"app": probe()}, {})
    stream, [before] = a.stream("app", "/events"), a.ps(user="alice")
    peer = a.listing("node", "list")[0]["peer"].encode()
    [(key, (record, lease))] = [it for it in nodes.etcd[0].entries().items() if peer in it[1][0]]
    assert not any(b"alice" in key + value for key, (value, _) in nodes.etcd[0].entries().items())
    nodes.etcd[0].ask("kv/put", key=key + b"-forged", value=record)
    assert nodes.states() == {"a": "serving"}
    nodes.etcd[0].ask("lease/revoke", ID=lease)
    nodes.etcd[0].ask("kv/deleterange", key=key.split(b"nodes/")[0] + b"policy")
    assert closes(stream, 5)
    until(lambda: not alive(before["pid"]) and a.ask("app").status == 200)


def test_a_node_without_the_database_yields_its_keys_and_never_serves_a_restored_one(nodes):
    a, b = nodes.add(), nodes.add(lease="4s")
    with nodes.postgres.connect() as db:
        db.run(f"CREATE USER {a.database} SUPERUSER")
        b.cluster["database"] = b.cluster["database"].replace("app@", f"{a.database}@")
        for node in nodes:
            node.write({"app": hello()})
        nodes.open({})
        a.run("node", "drain")
        first = a.ask("app").instance
        a.run("node", "resume")
        db.run(f"ALTER USER {a.database} NOLOGIN")
        db.run(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{a.database}'")
        until(lambda: nodes.states()["b"] == "standby")
        assert a.ask("app").instance != first and where(a) == ["a"]
        assert 'node "b" has not confirmed' in a.run("user", "add", "late").stderr
        a.run("backup", "file")
        a.stop()
        a.run("restore", "file", "--replace")
        db.run(f"ALTER USER {a.database} LOGIN")
    time.sleep(1)
    assert b.ask("app").status == 503


def test_only_a_node_can_talk_to_a_node(nodes):
    [a] = nodes.open({"app": hello()}, {})
    host, port = a.listing("node", "list")[0]["peer"].split(":")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with context.wrap_socket(socket.create_connection((host, port), timeout=30)) as stream:
        with pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"):
            stream.recv(100)
    twin = nodes.add(node="a", lease="3s").write(a.apps)
    assert 'another node is named "a"' in twin.run("serve", status=1).stderr


class Roaming(Jar):
    """Each step goes to the next node, as behind a balancer."""

    def __init__(self, nodes):
        super().__init__(nodes[0])
        self.ports = itertools.cycle([node.port for node in nodes])
        nodes[0].connect = lambda _=None: http.client.HTTPConnection(
            "127.0.0.1", next(self.ports), timeout=60
        )


def test_a_sign_in_may_go_through_several_nodes_and_one_refreshes_it(nodes, provider):
    for _ in range(2):
        node = nodes.add()
        node.write({"app": probe()}, oidc=provider.settings(node, passwords=True))
    a, b = nodes.open({})
    provider.steer(back=a.url(None, ""), accounts={"1": {"preferred_username": "carol"}}, next="1")
    a.add_user("pat")
    assert Roaming(nodes).sign_in("pat", "app")
    for life in [300, 3]:
        provider.steer(life=life)
        assert (jar := Roaming(nodes)).go(a.url(None, "/login/provider")).status == 200
    # Each node would find the session due while the first waits for its answer.
    provider.steer(life=300, delay=700)
    until(lambda: provider.steer()["refreshes"])
    time.sleep(1)
    assert provider.steer()["refreshes"] == 1 and jar.go(a.url("app")).received("X-Ppce-User") == ["carol"]


def test_dns_names_the_nodes_with_room_and_one_of_them_gets_the_certificate(nodes):
    a, b, c = nodes.add(), nodes.add(), nodes.add(**FRONT)
    with Pebble(a) as pebble:
        pebble.start()
        for number, node in enumerate(nodes, 1):
            dns = {
                "listen": f"127.0.0.1:{pebble.dns if node is c else free_port()}",
                "addresses": [f"192.0.2.{number}"],
            }
            node.write({"app": hello()}, domain=DOMAIN, dns=dns, tls=pebble.tls)
            node.authority = a.authority
        # The authority asks the node that has no certificate to order yet.
        c.write(tls={"self_signed": True}).start("serve")
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda node: node.start("serve"), [a, b]))
        assert until(lambda: shown(a), 60) == until(lambda: shown(b), 60)

    def addresses(name):
        return sorted(it.split()[-1][-1] for it in dig(("127.0.0.1", pebble.dns), name).get("ANSWER", []))

    assert addresses(f"app.{DOMAIN}") == ["1", "2"] and addresses(DOMAIN) == ["1", "2", "3"]
    c.run("node", "drain", "a")
    until(lambda: addresses(f"app.{DOMAIN}") == ["2"])
    b.stop()
    until(lambda: dig(("127.0.0.1", pebble.dns), f"app.{DOMAIN}")["status"] == "SERVFAIL")


def test_a_local_authority_and_registered_backends_are_the_same_on_all(nodes, echo):
    a, b = nodes.add(), nodes.add()
    b.authority = a.authority
    for node in nodes:
        node.write({"old": {"backends": []}}, tls={"self_signed": True})
    nodes.open({})
    path = f"/apps/old/backends/{echo.address}"
    assert a.portal(path, "ada", "PUT", {"level": "internal", "lease": "1h"}).status == 201
    assert len(b.portal("/apps/old/backends", "ada").json) == 1
    b.stop()
    assert len(b.start("serve").portal("/apps/old/backends", "ada").json) == 1
    assert b.portal(path, "ada", "DELETE").status == 204 and a.portal("/apps/old/backends", "ada").json == []


def test_there_is_one_log_and_one_budget(nodes, guest):
    release = {**NOISY, "purpose": "care", "min_people": 2, "every": "600ms"}
    release = {key: it for key, it in release.items() if key not in ["field", "clamp"]} | {
        "aggregate": "count"
    }
    apps = {"app": {"unikernel": guest("relay"), "per": "request", **ALL}}
    a, b, c = nodes.open(apps, {}, {}, {}, releases={"count": release})
    with ThreadPoolExecutor(9) as pool:
        assert {it.status for it in pool.map(lambda it: it.read("sessions/alice/one"), [*nodes] * 20)} == {
            200
        }
    assert len(b.entries(event="read", user="alice")) == 60 and "intact" in c.run("audit", "verify").stdout
    until(lambda: "did not run" in "".join(node.log() for node in nodes))
    assert len(a.entries(event="release")) == NOISY["budget"] / NOISY["epsilon"]


def test_a_job_runs_once_in_a_cluster_and_restart_and_logs_reach_each_node(nodes):
    job = {"app": "app", "user": "alice", "command": ["echo", "tick"], "every": "2s"}
    a, b = nodes.open({"app": probe()}, {}, {}, jobs={"tick": job})
    until(lambda: len(a.entries(action="job end")) >= 3, 30)
    times = sorted(datetime.fromisoformat(row["time"]) for row in a.entries(action="job"))
    assert min((later - earlier).total_seconds() for earlier, later in pairwise(times)) > 1
    old = {a.ask("app", user=user).instance for user in nodes.enrol(20)}
    assert {"a", "b"} == {row["node"] for row in a.ps() if row["id"] in old}
    shown = b.run("logs", "app").stdout
    assert all(instance in shown for instance in old) and "tick" in shown
    a.run("restart", "app")
    assert not old & {row["id"] for row in b.ps()}
