"""The command line and the management API."""

import json
import re
import signal
from pathlib import Path

import pytest
from harness import IS_ROOT, PROBE, ROOT, Jar, hello, probe, until, without_namespaces
from openapi_spec_validator import validate


def api(ppce, method, path, body=None, user="root"):
    return ppce.ask(
        None, f"/api/v1{path}", user, method, body and json.dumps(body), {"Content-Type": "application/json"}
    )


def test_the_leaky_example_leaks_when_shared_and_not_per_user(ppce):
    leaky = {"unikernel": "builtin:leaky"}
    ppce.serve({"shared": {**leaky, "per": "class"}, "private": leaky})
    assert all("Tax return of alice" in ppce.ask(app).text for app in ["shared", "private"])
    assert "Tax return of alice" in ppce.ask("shared", user="bob").text
    assert "Tax return of bob" in ppce.ask("private", user="bob").text


def test_without_namespaces_a_server_app_is_refused_with_the_remedy(unprivileged):
    unprivileged.configure({"app": probe(), "tender": hello()})
    unprivileged.add_user("alice")
    ppce = unprivileged.start("serve", wrapper=without_namespaces())
    assert (ppce.ask("app").status, ppce.ask("tender").status) == (502, 200)
    assert "user namespace" in ppce.log() and "ppce doctor" in ppce.log()


def test_run_needs_no_file_and_hides_an_installation_beside_it(either):
    either.configure({})
    either.add_user("carol")
    ppce = either.start("run", "--listen", "0", "--", *PROBE[:-1], "apps/probe.py")
    assert f"It sees /usr, {ppce.folder} " in ppce.printed
    assert ppce.ask("app").instance != ppce.ask("app", user="bob").instance
    assert sorted(ppce.inside("result = os.listdir('.')")) == ["apps", "server.log"]
    jar = Jar(ppce)
    for name in ["alice", "bob"]:
        assert jar.go(re.search(rf"{name} +(http\S+)", ppce.printed)[1]).received("X-Ppce-User") == [name]
    assert "no program" in ppce.run("run", "--", "no-such-program", status=2).stderr
    ppce.process.send_signal(signal.SIGHUP)
    assert ppce.process.wait(30) == 0
    ppce.configure({}, unknown=1)
    assert "which folder to hide" in ppce.run("run", "--", "true", status=2).stderr


def test_a_killed_trial_is_tidied_up_by_the_next(ppce):
    ppce.start("demo", "--listen", "0").process.kill()
    ppce.process.wait()
    state = Path(re.search(r"ppce -c (\S+)", ppce.printed)[1]).parent
    assert state.exists() and ppce.start("demo", "--listen", "0") and not state.exists()


def test_init_writes_a_file_that_works_and_overwrites_none(ppce):
    ppce.run("init")
    ppce.run("init", status=1)
    ppce.add_user("alice")
    assert re.search(r"hello at hello.localhost/\n.*signed in\n  users +alice", ppce.run("check").stdout)
    assert ppce.start("serve", "--listen", "0").ask("hello").text == "hello 1"
    assert "already serving" in ppce.run("serve", "--listen", "0", status=1).stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_works(ppce, encoding):
    text = '# blåbær\r\n[apps.a]\r\nunikernel = "builtin:hello"\r\nidle = "5 min"\r\nmemory = "1.5 GiB"\r\n'
    (ppce.folder / "ppce.toml").write_bytes(text.encode(encoding))
    assert "1.5 GiB each, ended after 5min idle" in ppce.run("check").stdout


def test_a_wrong_file_gets_its_name_its_line_and_a_suggestion(ppce):
    assert "ppce init" in ppce.run("serve", status=2).stderr
    (ppce.folder / "ppce.toml").write_text('[apps.a]\nunikernel = "builtin:hello"\nsparse = 2\n')
    error = ppce.run("serve", status=2).stderr
    assert "ppce.toml:3:" in error and 'did you mean "spares"' in error


def test_a_broken_app_is_named_and_takes_nothing_down(ppce):
    (script := ppce.folder / "apps/script").write_text("#!/no/such/shell\n")
    script.chmod(0o755)
    broken = {
        "missing": ({"command": ["no-such-program"]}, "no program"),
        "interpreter": ({"command": ["./script"], "dir": "apps"}, "needs an interpreter"),
        "unrunnable": ({"command": ["./probe.py"], "dir": "apps"}, "not executable"),
        "folder": (probe(dir="nowhere"), "No such file"),
        "image": ({"unikernel": "apps/probe.py"}, "not an ELF64 file"),
    }
    ppce.serve({"app": hello(), **{name: app for name, (app, _) in broken.items()}})
    checked = ppce.run("check", status=2).stderr
    for name, (_, cause) in broken.items():
        assert ppce.ask(name).status == 502
        assert all(cause in text for text in [checked, ppce.log(), ppce.run("start", name, status=1).stderr])
    assert ppce.ask("app").status == 200


def test_an_app_on_the_wrong_port_is_told_so(ppce):
    ppce.serve({"app": probe(env={"PORT": "5000"}, start_timeout="2s")})
    assert "set `port = 5000`" in ppce.run("start", "app", status=1).stderr


def test_doctor_lists_protections_with_remedies(unprivileged):
    rows = {row["name"]: row for row in unprivileged.listing("doctor")}
    assert all(rows[name]["ok"] for name in ["unikernels", "sandboxes", "landlock"])
    assert all(row["ok"] or row["remedy"] for row in rows.values())
    assert not (IS_ROOT and rows["memory"]["ok"])


def test_users_and_tokens_are_managed_with_no_server(ppce):
    ppce.configure({})
    ppce.add_user("alice", "--level", "secret", "--role", "a", "--role", "b")
    ppce.run("user", "set", "Alice", "--role", "c")
    assert ppce.listing("user", "list") == [
        {
            "name": "alice",
            "level": "secret",
            "roles": ["c"],
            "aliases": [],
            "subject": None,
            "disabled": False,
            "stored": 0,
        }
    ]
    assert "choose from" in ppce.run("user", "set", "alice", "--level", "top", status=2).stderr
    [token] = ppce.listing("token", "list")
    ppce.run("token", "revoke", token["id"])
    assert ppce.listing("token", "list", "alice") == []
    for words in [
        ("token", "revoke", token["id"]),
        ("token", "create", "nobody"),
        ("user", "remove", "nobody"),
        ("ps",),
    ]:
        assert "help: " in ppce.run(*words, status=1).stderr


def test_registered_apps_are_kept_across_restarts(ppce):
    ppce.configure({"filed": hello()})
    ppce.run("app", "add", "early", "--unikernel", "builtin:hello", "--per", "request")
    ppce.serve({"filed": hello()})
    ppce.run(
        "app",
        "add",
        "late",
        "--dir",
        "apps",
        "--set",
        "idle=90s",
        "--set",
        'allow=["user:bob"]',
        "--",
        *PROBE,
    )
    assert [ppce.ask("late", user=user).status for user in ["alice", "bob"]] == [403, 200]
    ppce.run("app", "add", "filed", "--unikernel", "builtin:hello", status=1)
    ppce.run("app", "add", "wrong", "--", "no-such-program", status=2)
    assert "ppce.toml" in ppce.run("app", "remove", "filed", status=1).stderr
    ppce.stop()
    assert [row["name"] for row in ppce.listing("app", "list") if row["registered"]] == ["early", "late"]
    assert ppce.start("serve").ask("early").text == "hello 1" and ppce.ask("late", user="bob").status == 200
    ppce.run("app", "remove", "late")
    assert ppce.ask("late", user="bob").status == 404
    until(lambda: not ppce.ps())


def test_instances_are_started_listed_and_stopped(ppce):
    ppce.serve({"app": probe()})
    spare = ppce.run("start", "app").stdout.strip()
    [row] = ppce.ps()
    assert list(row)[:7] == ["id", "app", "state", "user", "label", "pid", "node"] and row["state"] == "spare"
    assert ppce.run("logs", spare).stdout == "probe is starting\n"
    assert (
        ppce.run("start", "app", "--user", "bob").stdout.strip()
        == spare
        == ppce.ask("app", user="bob").instance
    )
    until(lambda: re.search(rf"{spare} +app +idle +bob", ppce.run("ps").stdout))
    ppce.run("stop", spare)
    ppce.run("stop", spare, status=1)
    assert 'did you mean "app"' in ppce.run("start", "apps", status=1).stderr


def test_the_api_manages_apps_and_instances(ppce):
    ppce.serve({})
    ppce.add_user("root", "--role", "admin")
    new = {"name": "app", "settings": hello(label=["secret"])}
    assert [api(ppce, "POST", "/apps", new).status for _ in range(2)] == [201, 409]
    wrong = api(ppce, "POST", "/apps", {"name": "b", "settings": hello(sparse=1)})
    assert wrong.status == 400 and "spares" in wrong.json["error"]
    assert (
        api(ppce, "GET", "/apps").json == [api(ppce, "GET", "/apps/app").json] == ppce.listing("app", "list")
    )
    started = api(ppce, "POST", "/instances", {"app": "app"}).json
    unmeasured = dict.fromkeys(["memory", "cpu_seconds", "disk"])
    for listed in [api(ppce, "GET", "/instances").json, ppce.ps()]:
        assert [row | unmeasured for row in listed] == [started | unmeasured]
    assert [
        api(ppce, method, f"/instances/{started['id']}").status for method in ["GET", "DELETE", "GET"]
    ] == [200, 204, 404]
    # Managing gives no clearance.
    assert (
        ppce.ask("app", user="root").status
        == api(ppce, "POST", "/instances", {"app": "app", "user": "root"}).status
        == 403
    )
    assert api(ppce, "GET", "/me").json == {"name": "root", "level": "public", "roles": ["admin"], "apps": []}
    assert (api(ppce, "POST", "/reload").status, api(ppce, "DELETE", "/apps/app").status) == (200, 204)


def test_the_api_is_described_and_has_none_of_the_operators_routes(ppce):
    validate(api(ppce.serve({"app": hello()}), "GET", "/openapi.json", user=None).json)
    assert ppce.ask(None, f"/control/output/{ppce.ask('app').instance}").status == 404
    assert ppce.ask(None, "/healthz", None, headers={"Host": "127.0.0.1"}).text == "ok\n"


def test_the_manual_names_every_key_of_an_app(ppce):
    keys = api(ppce.serve({}), "GET", "/openapi.json", user=None).json["components"]["schemas"]["AppSpec"][
        "properties"
    ]
    manual = (ROOT / "docs/reference/configuration.md").read_text()
    assert len(keys) > 20 and not [key for key in keys if f"| `{key}` |" not in manual]


def test_a_reload_displaces_no_registered_app_and_a_start_does(ppce):
    ppce.serve({}).run("app", "add", "early", "--unikernel", "builtin:hello")
    ppce.configure({"filed": hello(host="early.localhost")})
    assert "early" in ppce.run("reload", status=2).stderr
    ppce.stop()
    assert "early" in ppce.start("serve").log() and "reloaded" in ppce.run("reload").stderr
