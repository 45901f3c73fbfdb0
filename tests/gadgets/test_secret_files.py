import subprocess
from pathlib import Path

import pytest

from midstream import GadgetCall, UsageError
from midstream.gadgets import Workspace
from midstream.gadgets._secrets import is_secret_variable

SECRET = "made-up-1234"


def make(folder, *names, text=f"API_KEY={SECRET}\n"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read(name):
    return "ReadFile", {"file_path": name}


def command(*argv):
    return "RunCommand", {"argv": argv}


def test_which_files_hold_secrets(workspace, root):
    secret = """.env .ENV.local prod.env .env~ .envrc .dev.vars id_ed25519 deploy_rsa tls.key a.pem a.p12
    a.jks a.kdbx _netrc .npmrc .pgpass .htpasswd .git-credentials .vault-token .zsh_history prod.tfvars
    terraform.tfstate.backup kubeconfig wp-config.php credentials.json secrets.prod.yaml client_secret_1.json
    my-service-account.json .aws/config .kube/config .docker/config.json .ssh/github secrets/db_password
    example.com.key certs/www.example.org.p12 env.production api_key github_token openai_key.txt cookies.txt
    secrets.dev.local.yaml .dbt/profiles.yml .zhistory"""
    plain = """.env.example example.env.md secrets.sample.yml id_rsa.pub secrets.py tokenizer.json keys.ts
    env.py src/secrets/store.py package.json .docker/Dockerfile node_modules/a/test.key .git/config monkey
    locales/en/auth.json locales/en/password.json stop_token foreign_key.json pip.conf"""
    make(root, *secret.split(), *plain.split())
    assert [name for name in secret.split() if not workspace.withholds(name)] == []
    assert [name for name in plain.split() if workspace.withholds(name)] == []


def test_some_files_are_known_by_what_they_hold(workspace, root):
    make(root, "ca.pem", text="-----BEGIN CERTIFICATE-----\nAAAA\n")
    make(root, "deploy", "server.crt", "sample.pem", text="-----BEGIN OPENSSH PRIVATE KEY-----\nAAAA\n")
    make(root, "project-1.json", text='{"private_key": "-----BEGIN PRIVATE KEY-----"}')
    make(root, ".git/config", "pip.conf", text=f"url = https://me:{SECRET}@example.com/a.git\n")
    names = ["ca.pem", "deploy", "server.crt", "sample.pem", "project-1.json", ".git/config", "pip.conf"]
    assert [name for name in names if not workspace.withholds(name)] == ["ca.pem"]
    make(root, "example_account.py", text='{"private_key": "-----BEGIN PRIVATE KEY-----"}')
    assert workspace.withholds("example_account.py")


def test_which_variables_are_secret():
    names = "DBPASS SSHPASS API_TOKENS SIGNING_KEYS DB_PSW SEED_PHRASE OTEL_EXPORTER_OTLP_HEADERS"
    assert [name for name in names.split() if not is_secret_variable(name, SECRET)] == []
    values = [
        f"https://example.com/?a=1&token={SECRET}",
        f"Bearer {SECRET}",
        f"https://{'a' * 40}@example.com",
    ]
    assert [value for value in values if not is_secret_variable("SETTING", value)] == []
    assert not any(is_secret_variable(name, "made-up") for name in ("MAX_TOKENS", "BYPASS", "RANDOM_SEED"))


REVEALING = [
    read(".env"),
    read("link"),
    read("hard"),
    read("conf/real"),
    ("SearchFiles", {"pattern": "KEY", "path": ".env"}),
    ("EditFile", {"file_path": "sub dir/.env", "search": "API_KEY", "replace": "KEY"}),
    command("cat", ".env"),
    command("cat", "link"),
    command("cat", "sub dir/.env"),
    command("sh", "-c", "cd 'sub dir' && cat .en?"),
    command("sh", "-c", "cat $HOME/.aws/credentials"),
    command("dd", "if=.env"),
    command("grep", "-rh", "KEY"),
]


@pytest.fixture
def secrets(root):
    make(root, ".env", "sub dir/.env", "conf/real")
    make(Path.home(), ".aws/credentials", ".netrc")
    (root / "link").symlink_to(".env")
    (root / "hard").hardlink_to(root / ".env")
    (root / ".env.local").symlink_to("conf/real")


@pytest.mark.parametrize("call", REVEALING, ids=str)
async def test_a_secret_waits_for_approval_and_replacing_the_predicate_opens_nothing(
    workspace, converse, secrets, call
):
    paused = await converse(workspace, call)
    assert paused.stop_reason == "paused"
    assert workspace.caution(paused.pending[0].call).kind == "secret"
    unguarded = await converse([each.with_options(needs_approval=False) for each in workspace], call)
    assert "needs the user's approval" in unguarded.gadget_results[0].error
    assert SECRET not in paused.history.to_json() + unguarded.history.to_json()
    approved = await converse(workspace, call, approve=lambda call: True)
    assert SECRET in approved.gadget_results[0].result


async def test_what_shows_no_secret_does_not_ask(workspace, root, converse, secrets):
    make(root, "app.py", text="print(API_KEY)\n")
    result = await converse(
        workspace,
        ("SearchFiles", {"pattern": "KEY"}),
        ("SearchFiles", {"glob": ".env"}),
        command("ls", ".env"),
        command("true", "-m", "ignore .env too"),
        read("missing/.env"),
        ("WriteFile", {"file_path": "new/.env", "content": "A=1"}),
    )
    assert [outcome.status for outcome in result.gadget_results] == ["ok"] * 4 + ["error", "ok"]
    assert result.gadget_results[0].result.startswith("app.py:1:")
    assert SECRET not in result.history.to_json()
    assert SECRET in workspace.read_file(".env")  # The program's own call.


async def test_a_command_that_finds_a_secret_without_naming_it_is_masked(workspace, root, converse):
    make(root, "a/.env", text=f"# hidden remark\nAPI_KEY='{SECRET}'\nMODE=development\n")
    make(root, "app.py", text="remark = 'development'\n")
    result = await converse(
        workspace,
        command("grep", "-rn", "-A1", "remark", "."),
        command("find", "a", "-exec", "cat", "{}", ";"),
    )
    grep, found = (outcome.text for outcome in result.gadget_results)
    assert sorted(grep.splitlines()[1:]) == [
        "--",
        "./a/.env: [withheld]",
        "./app.py:1:remark = 'development'",
    ]
    assert "API_KEY='[withheld: a value of a/.env]'\nMODE=development" in found


async def test_a_patch_shows_no_secret_past_or_present_and_a_weak_password_is_masked(root, converse):
    make(root, "sub dir/.env", "plans.txt", "open.txt", text="DB_PASSWORD=former\n")
    subprocess.run(["sh", "-ec", "git init -q; git add ."], cwd=root, check=True)
    make(root, "sub dir/.env", text="DB_PASSWORD=hunter2\n")
    make(root, "plans.txt", "open.txt", text="changed\n")
    result = await converse(
        Workspace(root, deny=["plans.txt"]),
        [
            command("sh", "-c", "git diff; echo after"),
            command("sh", "-c", "find . -name '*nv' -exec cat {} +"),
        ],
    )
    patch, found = (each.text for each in result.gadget_results)
    assert (patch.count("former"), patch.count("+changed"), patch.count("\n[withheld]\n")) == (1, 1, 2)
    assert patch.endswith("after\n")
    assert "hunter2" not in patch + found
    assert "[withheld: a value of sub dir/.env]" in found


async def test_progress_is_masked_while_the_command_runs_and_at_its_end(workspace, root, converse):
    make(root, ".env")
    script = "grep -r KEY .; until [ -e seen ]; do sleep 0.01; done; find . -name '*nv' -exec cat {} +"
    reports = []
    async for event in converse(workspace, command("sh", "-c", script)):
        if event.type == "gadget_progress":
            reports.append(event.message)
            (root / "seen").touch()
    assert reports == ["./.env: [withheld]\n", "API_KEY=[withheld: a value of .env]\n"]


def test_a_preview_does_not_quote_a_secret_in_an_error(workspace, root):
    make(root, ".env")
    assert (
        workspace.preview(
            GadgetCall("EditFile", {"file_path": ".env", "search": "KEY=x", "replace": ""}, "a")
        )
        is None
    )


@pytest.mark.parametrize(
    ("rule", "opens"),
    [
        *((rule, True) for rule in ("conf/.env", "./conf/.env", ".env*", "**/.env", "{root}/conf/.env")),
        *((rule, False) for rule in ("conf", "conf/**", "conf/*", "*", ".*", "other/.env", ".")),
    ],
)
async def test_only_a_rule_that_names_a_secret_opens_it(root, converse, rule, opens):
    make(root, "conf/.env")
    result = await converse(Workspace(root, allow_read=[rule.format(root=root)]), read("conf/.env"))
    assert result.stop_reason == ("done" if opens else "paused")


async def test_a_named_link_does_not_open_the_secret_that_it_leads_to(root, converse):
    make(root, "id_rsa")
    (root / ".env.test").symlink_to("id_rsa")
    assert (await converse(Workspace(root, allow_read=[".env.test"]), read(".env.test"))).pending


@pytest.mark.parametrize("rule", ["private", "*.TXT", "docs/private/plan.txt", "{root}/docs", "link"])
async def test_a_denied_file_stays_out_whatever_is_approved(root, converse, rule):
    make(root, "docs/private/plan.txt")
    (root / "link").symlink_to("docs/private/plan.txt")
    calls = [read("docs/private/plan.txt"), read("link"), command("cat", "link")]
    calls += [("WriteFile", {"file_path": "link", "content": ""})]
    searches = [("SearchFiles", {"pattern": "KEY"}), command("grep", "-r", "KEY", ".")]
    workspace = Workspace(root, deny=[rule.format(root=root)])
    result = await converse(workspace, calls + searches, approve=lambda call: True)
    assert all("forbid" in outcome.error for outcome in result.gadget_results[: len(calls)])
    assert SECRET not in result.history.to_json()


@pytest.mark.parametrize(
    "option",
    [
        {"deny": ".env"},
        {"deny": [""]},
        {"allow_read": ["!a"]},
        {"pass_env": ["A=1"]},
        {"deny": [1]},
        {"deny": ["*.{pem,key"]},
    ],
)
def test_a_bad_rule_is_refused(root, option):
    with pytest.raises(UsageError):
        Workspace(root, **option)


async def test_reading_outside_is_refused_unless_it_is_asked_about_or_named(workspace, root, converse):
    make(root.parent, "lib/code.py", text="x = 1\n")
    make(root.parent, "lib/.env")
    calls = [read("../lib/code.py"), ("SearchFiles", {"pattern": "=", "path": "../lib"})]
    calls += [("ListDirectory", {"directory_path": str(root.parent / "lib")})]
    refused = await converse(workspace, calls, approve=lambda call: True)
    assert all("outside" in outcome.error for outcome in refused.gadget_results)

    asking = Workspace(root, ask_outside=True)
    paused = await converse(asking, calls)
    assert [asking.caution(request.call).kind for request in paused.pending] == ["outside"] * 3
    write = "WriteFile", {"file_path": "../lib/new", "content": ""}
    approved = await converse(asking, [*calls, write], approve=lambda call: True)
    assert [outcome.status for outcome in approved.gadget_results] == ["ok", "ok", "ok", "error"]
    assert approved.gadget_results[1].result.startswith(f"{root.parent}/lib/code.py:1:x = 1\n[Not searched")

    named = await converse(Workspace(root, allow_read=["../lib"]), calls, read("../lib/.env"))
    assert [outcome.status for outcome in named.gadget_results] == ["ok"] * 3
    assert named.stop_reason == "paused"


async def test_secret_variables_are_withheld_named_and_passed_on_request(root, monkeypatch):
    secret = dict.fromkeys(
        ["GITHUB_TOKEN", "PGPASSWORD", "AWS_SECRET_ACCESS_KEY", "db_pass", "MYSQL_PWD"], SECRET
    )
    secret |= {"DATABASE_URL": f"postgres://me:{SECRET}@db/app", "DEPLOY": "ghp_" + "a1" * 18}
    plain = {"MAX_TOKENS": "50", "GIT_AUTHOR_NAME": "a", "SSH_AUTH_SOCK": "/s", "REDIS_URL": "redis://db:1/0"}
    for name, value in (secret | plain).items():
        monkeypatch.setenv(name, value)
    call = {"argv": ["sh", "-c", "env; false"]}
    heading, *lines = (await Workspace(root).run_command.invoke(call)).error.splitlines()
    assert f"withheld: {', '.join(sorted(secret))}." in heading
    assert {line.partition("=")[0] for line in lines} & {*secret, *plain} == {*plain}
    passed = await Workspace(root, pass_env=["GITHUB_TOKEN", "AWS_*"]).run_command.invoke(call)
    assert passed.error.count(SECRET) == 2


async def test_the_sandbox_hides_secrets_and_the_home_folders_logins(confined, root, converse, secrets):
    make(root, ".env.test", "private.txt", text="named\n")
    subprocess.run("git init -q && git add -A", shell=True, cwd=root, check=True)
    workspace = Workspace(root, sandbox=True, allow_read=[".env.test"], deny=["private.txt"])
    script = "cat .env link hard conf/real */.env ~/.netrc private.txt .env.test; "
    script += "ls ~/.aws; echo x > .env; mv .env y"
    shown = (await workspace.run_command.invoke({"argv": ["sh", "-c", script]})).error
    assert (shown.count("sandbox hides"), shown.count("named"), shown.count("credentials")) == (7, 1, 0)
    assert SECRET in (root / ".env").read_text()
    result = await converse(workspace, command("git", "diff"))
    assert result.gadget_results[0].status == "ok"
    assert SECRET not in result.history.to_json()
