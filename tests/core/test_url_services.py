"""Services with a `url`, and services by their host names."""

import hashlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from clinic import READS
from cryptography import x509
from harness import ROOT, TALK, free_port, probe, program, until
from upstreams import BLOCK, KEY, Upstream

CALL = """
import http.client
def call(path="/v2/x", method="GET", body=None, headers={}, host="api.labs.test"):
    connection = connections.setdefault(host, http.client.HTTPSConnection(host, timeout=30))
    connection.request(method, path, body, headers)
    call.response = connection.getresponse()
    return [call.response.status, call.response.read().decode()]
connections = globals().get("connections", {})
"""
OK = [200, "results"]


@pytest.fixture
def upstream(clinic):
    with Upstream(clinic) as server:
        yield server


def open_labs(clinic, upstream, app=None, **settings):
    clinic.open(
        {"app": probe(uses=["labs"], **READS, **app or {})}, services={"labs": upstream.service(**settings)}
    )
    return lambda arguments="", user="alice": clinic.inside(f"{CALL}result = call({arguments})", user)


@pytest.mark.both_relays
def test_the_key_is_added_outside_and_is_nowhere_in_the_instance_or_the_logs(clinic, upstream):
    call = open_labs(clinic, upstream)
    assert call("headers={'Authorization': 'mine', 'Host': 'git.test', 'X-Own': '1'}") == OK
    [headers] = upstream.seen
    assert headers.get_all("Authorization") == [f"Bearer {KEY}"]
    assert (headers["Host"], headers["X-Own"]) == ("api.labs.test", "1")
    assert call("'/other'")[0] == 403
    search = f"""
needle = bytes.fromhex({KEY[::-1].encode().hex()!r})[::-1]
found = subprocess.run(["grep", "-rlsFf", "-", "/etc", "/ppce", "/tmp", ".", "/proc/self/environ"], input=needle, capture_output=True)
result = [found.stdout.decode(), os.path.exists("../labs.secret")]"""
    assert clinic.inside(search) == ["", False]
    told = [clinic.log(), clinic.run("check").stdout, clinic.run("logs", "app").stdout, str(clinic.entries())]
    assert KEY not in "".join(told) and KEY.encode() not in clinic.state_bytes()
    assert clinic.entries(event="connect", target="labs", user="alice")


@pytest.mark.both_relays
def test_only_the_listed_methods_and_the_paths_under_the_url_are_sent(clinic, upstream):
    call = open_labs(clinic, upstream, methods=["GET", "POST", "MOVE"])
    parts = "{'Content-Type': 'multipart/form-data; boundary=urlencoded'}"
    form = "{'Content-Type': 'application/x-www-form-urlencoded'}"
    for arguments, reason in {
        "method='DELETE'": "`methods`",
        "method='TRACE'": "`methods`",
        "'/v20'": "not under",
        "'/v2/../admin'": "could be read as",
        "'/v2/%2e%2e/admin'": "could be read as",
        "headers={'X-HTTP-Method-Override': 'DELETE'}": "overrides",
        "headers={'X_Http_Method': 'DELETE'}": "overrides",
        "'/v2/x?a=1&_method=DELETE', 'POST'": "overrides",
        f"'/v2/x', 'POST', 'a=1&%5Fmethod=DELETE', {form}": "overrides",
        f"'/v2/x', 'POST', '%20' * 30 + '_method=DELETE', {form}": "overrides",
        f"'/v2/x', 'POST', 'Content-Disposition: form-data;' + ' ' * 99 + \"name='_method'\", {parts}": "overrides",
        "method='MOVE', headers={'Destination': 'https://api.labs.test/admin'}": "not under",
        "method='MOVE', headers={'Destination': 'https://git.test/v2/y'}": "not under",
    }.items():
        status, text = call(arguments)
        assert status == 403 and reason in text, arguments
    assert upstream.requests == [] and len(clinic.entries(event="refused", action="send")) >= 4
    assert call("'/v2/x?to=https://git.test/'") == [302, ""] and len(upstream.requests) == 1
    assert call("method='MOVE', headers={'Destination': 'https://api.labs.test/v2/y'}") == OK


def test_services_on_one_host_need_paths_that_do_not_overlap(clinic, upstream):
    services = {
        "labs": upstream.service(),
        "top": upstream.service("https://api.labs.test/v3", label=["secret"]),
    }
    clinic.open({"app": probe(uses=list(services))}, services=services)
    assert clinic.inside(f"{CALL}result = [call(path)[0] for path in ['/v2/x', '/v3/x', '/v4']]") == [
        200,
        403,
        403,
    ]
    services["top"]["url"] = "https://api.labs.test/V2/top"
    assert "may be under that of another" in clinic.write().run("check", status=2).stderr


@pytest.mark.both_relays
def test_a_label_closes_the_service_and_the_user_learns_which_tag_did(clinic, upstream):
    call = open_labs(clinic, upstream, label=["internal"])
    assert call() == OK and clinic.label() == ["internal"]
    clinic.read("sessions/alice/one")
    status, text = call()
    assert status == 403 and '"training:alice"' in text and len(upstream.requests) == 1
    [instance] = clinic.portal("/me/instances").json
    assert [(row["target"], "training:alice" in row["reason"]) for row in instance["refusals"]] == [
        ("labs", True)
    ]
    assert "training:PERSON" in clinic.log() and "training:alice" not in clinic.log()
    assert call(user="bob") == OK and clinic.portal("/me/instances", "bob").json[0]["refusals"] == []


def test_a_mirror_is_sent_a_level_without_giving_it_and_a_server_that_stores_is_not(clinic, upstream):
    services = {"mirror": upstream.mirror(holds=["internal"])}
    clinic.open({"app": probe(uses=["mirror"], **READS)}, services=services)
    fetch = f"{CALL}result = call('/simple/tiny/', host='mirror.test')[0]"
    assert clinic.inside(fetch) == 200 and clinic.label() == []
    clinic.read("reports/one")
    assert clinic.inside(fetch) == 200
    clinic.read("sessions/alice/one")
    assert clinic.inside(fetch) == 403
    services["mirror"]["methods"] = ["GET", "POST"]
    assert "a service that can store" in clinic.write().run("check", status=2).stderr


@pytest.mark.both_relays
def test_bodies_stream_in_both_directions(clinic, upstream):
    open_labs(clinic, upstream)
    code = f"""{CALL}
import hashlib, urllib.request
block = bytes(range(256)) * 4096
digest = hashlib.file_digest(urllib.request.urlopen("https://api.labs.test/v2/x?mib=300"), "sha256")
result = [digest.hexdigest(), call(method="PUT", body=iter([block] * 40))[1]]"""
    expected = [hashlib.sha256(BLOCK * count).hexdigest() for count in [300, 40]]
    assert clinic.inside(code) == expected
    with open(f"/proc/{clinic.process.pid}/status") as status:
        assert int(next(line for line in status if line.startswith("VmHWM")).split()[1]) < 200 << 10


@pytest.mark.both_relays
def test_a_service_that_is_slow_or_down_or_has_the_wrong_certificate_gives_a_clear_error(clinic, upstream):
    call = open_labs(clinic, upstream, timeout="500ms")
    status, text = call("'/v2/x?sleep=3'")
    assert status == 504 and "500ms" in text
    for names, days, cause in [
        (["other.test"], 30, "not valid for name"),
        (["api.labs.test"], -1, "expired"),
    ]:
        upstream.present(names, days=days)
        status, text = call()
        assert status == 502 and cause in text
    upstream.present(["api.labs.test"])
    service = clinic.policy["services"]["labs"]
    del service["ca"]
    clinic.write().run("reload")
    assert "unknown authority" in call()[1]
    service["address"] = f"127.0.0.1:{free_port()}"
    clinic.write().run("reload")
    status, text = call()
    assert status == 502 and "refused" in text and len(upstream.requests) == 1
    assert "certificate" in clinic.log() and KEY not in clinic.log()


@pytest.mark.both_relays
def test_a_reload_changes_the_key_on_an_open_connection_and_keeps_the_instance(clinic, upstream):
    call = open_labs(clinic, upstream)
    assert call() == OK
    before = clinic.ask("app").instance
    upstream.keys.clear()
    upstream.add_key("second-key")
    assert call()[0] == 401
    clinic.run("reload")
    assert call() == OK and clinic.ask("app").instance == before


def test_the_sandboxs_authority_is_valid_only_for_its_services_and_no_other_app_trusts_it(clinic, upstream):
    clinic.apps["other"] = probe()
    open_labs(clinic, upstream)
    read = "result = open('/etc/ssl/certs/ca-certificates.crt').read()"
    [own, other] = [
        set(x509.load_pem_x509_certificates(clinic.inside(read, app=app).encode()))
        for app in ["app", "other"]
    ]
    [authority] = [it for it in own - other if "ppce" in it.subject.rfc4514_string()]
    names = authority.extensions.get_extension_for_class(x509.NameConstraints).value.permitted_subtrees
    assert [str(name.value) for name in names] == ["api.labs.test", "invalid", "0.0.0.0/32"]
    assert clinic.inside("socket.gethostbyname('api.labs.test')", app="other")["errno"] < 0


@pytest.mark.both_relays
def test_two_services_share_port_443_and_a_handshake_for_another_name_is_refused(clinic, upstream):
    shutil.copy(upstream.authority.file, clinic.folder / "apps")
    plain = {"address": upstream.address, "host": "mirror.test", "port": free_port(), "label": []}
    services = {"labs": upstream.service(), "git": upstream.service("https://git.test"), "plain": plain}
    clinic.open({"app": probe(uses=list(services))}, services=services)
    code = f"""{CALL}
import ssl
def shake(host, port, name, authority=None):
    try:
        context = ssl.create_default_context(cafile=authority)
        return bool(context.wrap_socket(socket.create_connection((host, port)), server_hostname=name))
    except ssl.SSLError as error:
        return error.reason
port = {plain["port"]}
result = [
    call(), shake("git.test", 443, "git.test"), shake("git.test", 443, "api.labs.test"),
    shake("mirror.test", port, "mirror.test", "authority.pem"), shake("127.0.0.1", port, "git.test", "authority.pem"),
]"""
    refused = "TLSV1_UNRECOGNIZED_NAME"
    assert clinic.inside(code) == [OK, True, refused, True, refused]


def test_unmodified_clients_trust_a_service_with_no_setting(clinic, upstream, node, packages):
    services = {"labs": upstream.service(), "mirror": upstream.mirror(), "git": upstream.git_server()}
    go = {"GOCACHE": str(ROOT / "target/go"), "CGO_ENABLED": "0", "HOME": str(clinic.folder)}
    subprocess.run(
        [program("go"), "build", "get.go"], cwd=clinic.folder / "apps", env=os.environ | go, check=True
    )
    app = probe(uses=list(services), mounts=packages[:1], env={"PYTHONPATH": packages[0]})
    clinic.open({"app": app}, services=services)
    url = "https://api.labs.test/v2/x"
    for command, expected in [
        (f"curl -sS {url}", "results"),
        (f"python3 -c \"import requests; print(requests.get('{url}').text)\"", "results"),
        (f"python3 -c \"import httpx; print(httpx.get('{url}').text)\"", "results"),
        (f"{node} -e \"fetch('{url}').then((it) => it.text()).then(console.log)\"", "results"),
        (f"./get {url}", "results"),
        (f"{program('java')} Get.java {url}", "results"),
        (f"{program('ruby')} -rnet/http -e \"puts Net::HTTP.get(URI('{url}'))\"", "results"),
        (f"{program('php')} -r \"readfile('{url}');\"", "results"),
        (f"{program('Rscript')} -e \"cat(readLines('{url}', warn = FALSE))\"", "results"),
        (
            "cd; python3 -m pip install -q -t lib -i https://mirror.test/simple tiny && cat lib/tiny.py",
            "VALUE = 42",
        ),
        (
            "cd; npm install --silent --no-audit --registry https://mirror.test/npm tiny && ls node_modules",
            "tiny",
        ),
        ("cd; git clone -q https://git.test/study.git && cat study/README", "protocol"),
    ]:
        done = clinic.run("exec", "app", "--user", "alice", "--", "sh", "-c", command)
        assert done.stdout.strip() == expected, done.stderr


@pytest.mark.both_relays
def test_a_spare_uses_a_service_that_holds_nothing_and_is_told_why_it_may_not_use_another(clinic, echo):
    setup = f"import socket\n{TALK}line = dial(514); assert talk(line, 'hello')"
    services = {"log": {"address": echo.address, "port": 514, "label": []}}
    clinic.open({"app": probe(uses=["log"], spares=1, env={"SETUP": setup}, **READS)}, services=services)
    [spare] = until(lambda: clinic.ps(state="spare"))
    assert (
        clinic.ask("app").instance == spare["id"] and clinic.inside("result = talk(line, 'mine')") == "MINE"
    )
    clinic.read("reports/one")
    assert clinic.inside("result = talk(line, 'secret')") == "" and b"secret" not in echo.heard
    services["log"]["holds"] = ["training"]
    clinic.apps["app"]["env"]["NEW"] = "1"
    assert "when it had no user" in clinic.write().run("reload", status=1).stderr
    assert clinic.entries(event="refused", action="connect", user=None)


def test_a_start_that_a_label_prevents_names_the_tag_to_the_user_and_the_operator(clinic, echo):
    setup = f"import socket\n{TALK}assert talk(dial(514), 'hello')"
    services = {"vault": {"address": echo.address, "port": 514, "label": ["confidential"]}}
    clinic.open({"app": probe(uses=["vault"], env={"SETUP": setup})}, services=services)
    answer = clinic.ask("app")
    assert answer.status == 502 and "vault" in answer.text and "confidential" in answer.text
    assert any("vault" in line and "confidential" in line for line in clinic.log().splitlines())
    assert clinic.ask("app", user="tom").status == 200


def test_at_max_connections_an_idle_instance_gives_way(clinic, echo):
    services = {"db": {"address": echo.address, "port": 5432, "label": [], "max_connections": 1}}
    clinic.open({"app": probe(uses=["db"])}, services=services)
    connect = TALK + "line = dial(5432); result = talk(line, 'hi')"
    busy = (
        TALK + "import time; line = dial(5432); talk(line, 'hi'); time.sleep(2); result = talk(line, 'still')"
    )
    with ThreadPoolExecutor() as pool:
        first = pool.submit(clinic.inside, busy, "alice")
        until(lambda: echo.heard)
        assert clinic.inside(connect, "bob") == "HI" and first.result() == "STILL"
    assert echo.heard == b"histillhi" and clinic.inside("result = talk(line, 'late')") == ""


def test_a_copy_has_the_names_and_the_trust_of_its_template(clinic, upstream):
    warm = "import urllib.request; urllib.request.urlopen('https://api.labs.test/v2/start').read()"
    app = {"command": [sys.executable, "probe.py"], "clone": True, "env": {"SETUP": warm}}
    call = open_labs(clinic, upstream, app)
    assert call() == call(user="bob") == OK and upstream.requests[0] == "GET /v2/start"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"url": "api.labs.test"}, "https://"),
        ({"url": "https://ann:hunter2@api.labs.test"}, "put the credential in `headers`"),
        ({"url": "http://api.labs.test", "address": "api.labs.test:80", "ca": None}, "in the clear"),
        ({"methods": ["GTE"]}, "GET"),
        ({"methods": ["TRACE"]}, "show the app the credential"),
        ({"header": {}}, "headers"),
        ({"headers": {"Host": "x"}}, "cannot add this header"),
        ({"headers": {"Authorization": {"file": "absent"}}}, "absent"),
        ({"ca": "labs.secret"}, "PEM"),
        ({"headers": {"Authorization": "key\u200b"}}, "invisible"),
    ],
)
def test_a_wrong_setting_gets_its_line_and_a_suggestion(clinic, upstream, settings, message):
    service = {key: value for key, value in upstream.service(**settings).items() if value is not None}
    error = (
        clinic.write({"app": probe(uses=["labs"])}, services={"labs": service}).run("check", status=2).stderr
    )
    assert message in error and "ppce.toml:" in error and "help:" in error
    assert "hunter2" not in error and KEY not in error
