"""Which files, variables and values look like secrets.

The names are those that secret scanners (Gitrob, Earlybird, Whispers) and coding agents commonly list.
"""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from midstream._core.credentials import KEY_VARIABLES
from midstream.gadgets._text import open_unblocked

# Published packages: their test keys and certificates are no secret, and programs need them.
DEPENDENCY_FOLDERS = frozenset({"node_modules", "site-packages", "dist-packages"})

_DATA = r"\.(json|ya?ml|toml|ini|cfg|conf|txt|csv|xml|properties|plist|pickle|db)"
_NAMES = "|".join(
    [
        # Variables.
        r"\.env([._-].*|rc(\..*)?)?|.*\.env(\.(local|dev\w*|prod\w*|stag\w*|test))?|\.flaskenv|\.dev\.vars.*|\.renviron",
        r"env\.(local|dev|development|prod|production|staging)",
        # Keys, and stores of keys and passwords.
        r".*\.(pem|key|p8|pk8|p12|pfx|pkcs12|ppk|jks|jceks|bks|keystore|keytab|kdbx?|psafe3|kwallet|ovpn)",
        r".*\.(keychain(-db)?|agilekeychain|keyring|secrets?|token|publishsettings)|secring\.gpg|wallet\.dat",
        r"id_(rsa|dsa|ecdsa|ed25519)[\w-]*|[\w.-]*_(rsa|dsa|ecdsa|ed25519)|ssh_host_\w+_key",
        r"(.*[._-])?(private|secret)[._-]?key(\.asc|\.gpg|\.der)?|.*(private|secret).*\.asc",
        r"\.?(\w+_)?((key|token)\.txt|(api[_-]?key|password)(\.txt)?)|(access|oauth)_?tokens?\.json",
        r"\.?((access|api|auth|deploy|gh|github|gitlab|hf|npm)_)?(key|token)",
        # Logins that programs keep.
        r"[._]netrc|\.(npmrc|pypirc|pgpass|git-credentials|gitcookies|htpasswd|htdigest|dockercfg|s3cfg|boto)",
        r"\.(my\.cnf|mylogin\.cnf|pg_service\.conf|authinfo|terraformrc|databrickscfg|msmtprc|fetchmailrc)",
        r"\.(vault[_-]?(token|pass\w*)(\.txt)?|yarnrc\.yml|sentryclirc|ftpconfig|remote-sync\.json|claude\.json)",
        r"\.(dockerconfigjson|smbcredentials|passwd-s3fs|erlang\.cookie|ossutilconfig|tugboat|trc)",
        r"cookies\.(txt|sqlite)|recentservers\.xml|sitemanager\.xml|proftpdpasswd|secret_token\.rb|wg\d+\.conf",
        r"pgpass\.conf|htpasswd|rclone\.conf|(.*\.)?kubeconfig(\.ya?ml)?|wp-config\.php|sftp(-config)?\.json",
        r"local\.settings\.json|(key|keystore|signing)\.properties|logins\.json|key[34]\.db|login data",
        r"\.?token\.(json|pickle|txt)|kaggle\.json|credentials\.tfrc\.json|.*_accesskeys\.csv",
        rf"\.?(credentials|secrets?)|(.*[._-])?(credentials?|creds|secrets?|passwords|api[_-]?keys?)(\.\w+){{0,2}}{_DATA}",
        r"(client_secret|.*service[_-]?account|.*-adminsdk-).*\.json",
        # Infrastructure, and shells' histories.
        r".*\.(tfvars(\.json)?|tfstate(\..*)?)|\.(\w+_|z)?history|\.histfile|fish_history",
    ]
)
_BACKUP = r"(~|#|\.(bak|backup|old|orig|save|sw[op]|\d+))?"
_NAME = re.compile(rf"#?({_NAMES}){_BACKUP}", re.DOTALL)
# Most of what a search meets. None of the names above is like these, and they are slow to try.
_SOURCE = re.compile(r"\w+\.(pyi?|[jt]sx?|go|rs|java|kt|swift|cs|[ch](pp)?|md|css|html)")
_PUBLIC = re.compile(r"(^|[._-])(example|sample|template|tmpl|dist|schema)s?(?!\.(com|org|net)\b)([._-]|$)")
# Folders and files that hold logins. They are found in the home folder, and count wherever they are.
_PLACES = (
    ".ssh .gnupg .aws .azure .kube .oci .password-store .secrets .docker/config.json .m2/settings.xml "
    ".gradle/gradle.properties .cargo/credentials.toml .gem/credentials .composer/auth.json .codex/auth.json "
    ".claude/.credentials.json .gemini/oauth_creds.json .terraform.d/credentials.tfrc.json .kaggle "
    ".pulumi/credentials.json .huggingface/token .cache/huggingface/token .cache/huggingface/stored_tokens "
    ".config/gcloud .config/gh/hosts.yml .config/hub .config/glab-cli .config/git/credentials .config/op "
    ".config/github-copilot .config/doctl .config/rclone .config/sops .config/containers/auth.json "
    ".config/pypoetry/auth.toml .local/share/keyrings .local/share/opencode/auth.json .mozilla "
    ".config/google-chrome .config/chromium Library/Keychains .config/midstream/config.toml "
    ".local/share/midstream .config/stripe .config/ngrok .config/netlify .netlify/config.json "
    ".fly/config.yml .wrangler/config .okta .dbt/profiles.yml .snowsql/config .davfs2/secrets"
)
_PLACE = re.compile(
    rf"/({'|'.join(map(re.escape, _PLACES.lower().split()))})(/|$)|^/etc/g?shadow|^/proc/.*/environ$"
)
_SECRETS_FOLDER = re.compile(r"(^|/)(secrets|credentials)$")
_DATA_FILE = re.compile(rf"[^.]*|.*{_DATA}", re.DOTALL)
# Names under which a key is often kept, but so are other things.
_MAY_BE_A_KEY = re.compile(
    r"\.?[^.]*|.*\.(json|txt|crt|cert?|asc|priv|private|rsa|pk|bak|backup|old)", re.DOTALL
)
# Settings that are secret only if they hold a login.
_MAY_HOLD_A_LOGIN = re.compile(
    r"/(\.git/config|\.bundle/config|pip\.(conf|ini)|nuget\.config|\.(wget|curl)rc)$"
)
_PRIVATE_KEY = re.compile(rb'(\A\s*|"private_key": ?")-----BEGIN [A-Z ]*PRIVATE KEY')
_LOGIN = re.compile(
    rb"(?im)https?://[^/@\s]*(:|\w{30})[^/@\s]*@|header\s*=\W*authorization|^\w*password\s*=|cleartextpassword"
    rb"|^bundle_\w+__(com|org|io): "
)
_MOST_BYTES = 65_536

_SECRET_WORD = re.compile(
    r"(?i)(^|[^a-z])(pass|pw|psw|pat|auth|authorization|bearer|jwt|dsn|salt|cookie|creds|webhook|sas|hmac|totp)([^a-z]|$)"
    r"|(key|token)([^a-z]|$)|(api|access|auth|private|signing)_?(keys|tokens)|[^a-z]pwd$|(db|ssh)pass$"
    r"|secret|pass(wo?r?d|phrase|code)|credential|conn(ection)?_?str|^(bw|op)_session|mnemonic|seed_phrase"
    r"|^otel_.*_headers$"
)
_HARMLESS_VARIABLE = re.compile(r"GIT_CONFIG_KEY_\d+|SSH_AUTH_SOCK|PASSWORD_STORE_DIR")
_SECRET_VALUE = re.compile(
    r"://[^/\s:@]{0,200}:[^/\s@]{1,500}@|(?i:password|pwd|accountkey)=|PRIVATE KEY-----|hooks\.slack\.com/"
    r"|://\w{30,500}@|(?i:[?&](access_token|token|api_?key|sig)=|\bbearer [\w.-]{8})|/api/webhooks/"
    r"|\b(gh[pousr]_|github_pat_|glpat-|xox[abprs]-|[sr]k_live_|sk-|hf_|npm_[a-zA-Z0-9]{20}|pypi-Ag|AIza|AKIA|eyJ)[\w-]{16}"
)
_ASSIGNMENT = re.compile(
    r"""([\w-]{1,100})["']?(?:\s*[=:]\s*|\s+)(?:"([^"]*)"|'([^']*)'|(\S{1,4096}+)(?=\s+#|\s*$))"""
)
_RANDOM = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[\w+/=-]{24,}")
_SHORTEST_VALUE = 8


def is_secret_file(path: str, root: str) -> bool:
    """By this absolute path alone, and for a few names by the file's start. Links are not followed."""
    folder, _, name = path.replace(os.sep, "/").lower().rpartition("/")
    is_dependency, holds_logins, holds_secrets = _kind_of_folder(folder, root)
    if is_dependency or name.endswith(".pub"):
        return False
    if _PUBLIC.search(name):
        return _holds_a_key(path)
    if not holds_logins and _SOURCE.fullmatch(name):
        return False
    if name.endswith(".pem"):  # Most are certificates, which are public.
        return not re.search(rb"BEGIN (CERTIFICATE|PUBLIC KEY)", head := _head(path)) or b"PRIVATE" in head
    if _NAME.fullmatch(name) or (holds_secrets and _DATA_FILE.fullmatch(name)):
        return True
    if holds_logins and _PLACE.search(f"{folder}/{name}"):
        return True
    if name in ("auth.json", "auth.toml"):  # Deeper down, most of these are translations.
        return folder == root.replace(os.sep, "/").lower() or "/." in folder
    if _MAY_HOLD_A_LOGIN.search(f"{folder[-10:]}/{name}"):
        return bool(_LOGIN.search(_head(path)))
    return bool(_MAY_BE_A_KEY.fullmatch(name)) and _holds_a_key(path)


def _holds_a_key(path: str) -> bool:
    return bool(_PRIVATE_KEY.search(_head(path, 1_024)))


@lru_cache(maxsize=256)
def _kind_of_folder(folder: str, root: str) -> tuple[bool, bool, bool]:
    """Whether it is in a published package, may be one of the `_PLACES`, and is named for secrets."""
    below_root = folder.removeprefix(root.replace(os.sep, "/").lower())
    return (
        not DEPENDENCY_FOLDERS.isdisjoint(below_root.split("/")),
        bool(re.search(r"/\.|/library/|^/etc$|^/proc/", folder)),
        bool(_SECRETS_FOLDER.search(below_root)),
    )


def is_secret_folder(path: Path) -> bool:
    return bool(_PLACE.search(path.as_posix().lower()))


def home_credentials() -> list[Path]:
    """The files and folders of logins that the home folder has."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111
    places = [home / place for place in _PLACES.split()]
    for variable, usual in (("XDG_CONFIG_HOME", ".config/"), ("XDG_DATA_HOME", ".local/share/")):
        if folder := os.environ.get(variable):
            places += [Path(folder, p.removeprefix(usual)) for p in _PLACES.split() if p.startswith(usual)]
    places += [
        Path(os.environ[name])
        for name in ("KUBECONFIG", "GOOGLE_APPLICATION_CREDENTIALS")
        if os.environ.get(name)
    ]
    places += [
        path for path in filter(os.path.isfile, home.glob("*")) if is_secret_file(str(path), str(home))
    ]
    return [Path(os.path.realpath(place)) for place in places if os.path.exists(place)]  # noqa: PTH110


def is_secret_variable(name: str, value: str) -> bool:
    if name in KEY_VARIABLES or _SECRET_VALUE.search(value):
        return True
    is_switch = value.lower() in ("", "0", "1", "true", "false", "yes", "no", "on", "off")
    return bool(_SECRET_WORD.search(name)) and not is_switch and not _HARMLESS_VARIABLE.fullmatch(name)


def values_in(path: str) -> Iterator[str]:
    """The keys and passwords in a file of secrets, without its ordinary settings."""
    for line in map(str.strip, _head(path).decode("utf-8-sig", "replace").splitlines()):
        values = [line] if re.fullmatch(r"\w[\w+/.-]*=*", line) else []
        for name, *spellings in _ASSIGNMENT.findall(line) if not values else ():
            value = "".join(spellings)
            if is_secret_variable(name, value) or _RANDOM.fullmatch(value):
                # A weak password also stands for other things, but not after its name.
                values.append(value if is_distinctive(value) else line)
        yield from filter(is_distinctive, values)


def is_distinctive(value: str) -> bool:
    """Whether it can be masked. A password such as "postgres", or a path, also stands for other things."""
    is_word = value.isalpha() and value.islower() and len(value) < 2 * _SHORTEST_VALUE
    return len(value) >= _SHORTEST_VALUE and not is_word and not os.path.exists(value)  # noqa: PTH110


def _head(path: str, size: int = _MOST_BYTES) -> bytes:
    try:
        if not os.path.isfile(path):  # noqa: PTH113
            return b""
        with open(path, "rb", buffering=0, opener=open_unblocked) as file:
            return file.read(size) or b""
    except OSError:
        return b""
