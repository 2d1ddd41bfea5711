"""`Sandbox`, and the bubblewrap command line that enforces it.

A command sees the host's file system read-only, under a stack of mounts. Each path gets one kind
of mount, and they are made from the shortest path to the longest, so the nearest rule wins: a
folder can be hidden inside a writable one, or writable inside a hidden one.

``/tmp`` and ``/run`` are replaced with empty folders. A read-only mount does not stop a connection
to a Unix socket, and those two hold the sockets of Docker, D-Bus, X11 and ``ssh-agent``. What the
command itself needs from them, such as its working folder, is then mounted again.

The usual homes of credentials are hidden, and what git or a coding CLI would later run from a
writable folder is read-only. The user's own rules are laid over those, so naming a path opens it.

Two of bubblewrap's usual options are left out. ``--die-with-parent`` would kill the command at
``SIGTERM``, with no grace. ``--new-session`` would take it out of the group that we signal, and it
has no terminal to protect in any case.
"""

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeAlias, final

import attrs

from trio_agents._values import checks
from trio_agents._values.errors import CompositionError

Mount: TypeAlias = Literal["read", "write", "empty", "hidden"]

READY = b"."
"""The first byte of a confined command's stdout. It proves that the sandbox was set up."""

# Without this, bubblewrap's own failure would look like a command that exited with status 1.
_ANNOUNCE = ("/bin/sh", "-c", 'printf . && exec "$@"', "sandbox")
_EMPTIED = ("/tmp", "/run")
_HARMLESS = re.compile("PATH|HOME|LANG|LANGUAGE|LC_.*")

_CREDENTIALS = {
    # For each variable, what is hidden under the folder that it names.
    "HOME": """
        .ssh .gnupg .netrc .git-credentials .password-store .1password .pki .vault-token
        .aws .azure .oci .boto .s3cfg .kube .terraformrc .terraform.d/credentials.tfrc.json
        .docker .colima .lima .orbstack .pgpass .my.cnf .databrickscfg .kaggle
        .npmrc .pypirc .cargo/credentials .cargo/credentials.toml .gem/credentials
        .m2/settings.xml .gradle/gradle.properties .huggingface/token
        .claude .claude.json .claude.json.backup .codex .gemini .pi .copilot .acpx .cursor
        .qwen .kimi .env .bash_history .zsh_history .mozilla
    """,
    "XDG_CONFIG_HOME": """
        gcloud gh hub glab-cli github-copilot git/credentials op doctl rclone sops anthropic
        containers/auth.json pypoetry/auth.toml opencode cursor google-chrome chromium
    """,
    "XDG_DATA_HOME": "keyrings python_keyring uv/credentials opencode",
    "XDG_CACHE_HOME": "huggingface/token huggingface/stored_tokens",
    "HF_HOME": "token stored_tokens",
    "CARGO_HOME": "credentials credentials.toml",
}
_XDG = {"XDG_CONFIG_HOME": ".config", "XDG_DATA_HOME": ".local/share", "XDG_CACHE_HOME": ".cache"}
# Each of these moves one of the above to another place.
_MOVED_BY = """
    GNUPGHOME NETRC PGPASSFILE KUBECONFIG DOCKER_CONFIG GH_CONFIG_DIR NPM_CONFIG_USERCONFIG
    AWS_SHARED_CREDENTIALS_FILE AWS_WEB_IDENTITY_TOKEN_FILE AZURE_CONFIG_DIR
    AZURE_FEDERATED_TOKEN_FILE CLOUDSDK_CONFIG GOOGLE_APPLICATION_CREDENTIALS
    CLAUDE_CONFIG_DIR CODEX_HOME PI_CODING_AGENT_DIR COPILOT_HOME
"""
# In a project's folder. Each names commands that would later run outside the sandbox.
_HOOKS = """
    .git/hooks .git/config .mcp.json .claude/settings.json .claude/settings.local.json
    .claude/hooks .codex .gemini/settings.json .pi .opencode opencode.json .acpxrc.json
"""


def _paths(given: Iterable[str | os.PathLike[str]]) -> tuple[str, ...]:
    what = "Sandbox(write=, hide=, read=)"
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise CompositionError(f"{what} take lists, such as ['.']; got {given!r:.80}.")
    paths = []
    for path in given:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
            raise CompositionError(f"{what} take paths; got {path!r:.80}.")
        paths.append(os.path.realpath(os.path.expanduser(path)))
    return tuple(paths)


@final
@attrs.frozen
class Sandbox:
    """What a command may do. Give it as ``sandbox=`` to whatever starts one.

    The command can read what you can, except for the usual homes of credentials, such as
    ``~/.ssh``. It has a ``/tmp`` and a ``/run`` of its own, and sees no other process. Unless you
    give it ``env``, it gets only ``PATH``, ``HOME`` and the locale.

    It takes Linux and bubblewrap. Where it cannot be enforced, the command is not run, and that is
    a `~trio_agents.CommandError`. Relative paths, ``~`` and links mean what they do now.

    Its ``cwd``, its program, the folders of its ``PATH`` and the files among its arguments stay
    readable under ``/tmp`` and ``/run``, with the virtual environment or ``node_modules`` around
    them. Unless it is writable, ``.git/lfs`` appears empty, and what is stored there is thrown
    away.
    """

    write: tuple[str, ...] = attrs.field(default=(), converter=_paths)
    """The only folders and files that it can change. They must exist when it starts."""
    hide: tuple[str, ...] = attrs.field(default=(), converter=_paths)
    """Folders that it sees as empty, and files that it cannot open."""
    network: bool = False
    """Whether it shares the host's network, loopback included."""
    read: tuple[str, ...] = attrs.field(default=(), converter=_paths, kw_only=True)
    """What it can read and not change, though that would be hidden, or lies inside `write`."""

    def __attrs_post_init__(self) -> None:
        checks.instance("Sandbox(network=)", self.network, bool, "True or False")

    def describe(self) -> dict[str, Any]:
        return attrs.asdict(self) | {"read": self.read or None}


def check_sandbox(sandbox: object) -> None:
    checks.instance("sandbox=", sandbox, Sandbox | None, "a Sandbox(...), or None")


def inherited_environment(sandbox: Sandbox | None) -> dict[str, str]:
    """What a command gets of our environment, if it is given none."""
    if sandbox is None:
        return dict(os.environ)
    return {name: value for name, value in os.environ.items() if _HARMLESS.fullmatch(name)}


def confine(
    sandbox: Sandbox, argv: Sequence[str], cwd: str | None, env: Mapping[str, str]
) -> list[str]:
    """The arguments that run ``argv`` in ``sandbox``. Raises `OSError` if none can."""
    bubblewrap = _find_bubblewrap(sandbox)
    folder = Path(os.path.realpath(cwd or "."))
    mounts = mounts_for(sandbox, folder, env, _needed(argv, folder, env))
    command = [bubblewrap, "--unshare-all", "--cap-drop", "ALL"]
    if sandbox.network:
        command.append("--share-net")
    sealed = []
    for path in sorted(mounts):
        match mounts[path]:
            case "read":
                command += ["--ro-bind", str(path), str(path)]
            case "write":
                command += ["--bind", str(path), str(path)]
            case "empty":
                command += ["--tmpfs", str(path)]
            case "hidden" if path.is_dir():
                command += ["--tmpfs", str(path)]
                sealed += ["--remount-ro", str(path)]  # last, as there may be mounts to make in it
            case "hidden":
                command += ["--ro-bind", os.devnull, str(path)]
        if path == path.parent:
            command += ["--dev", "/dev", "--proc", "/proc"]
    return [*command, *sealed, "--chdir", str(folder), "--", *_ANNOUNCE, *argv]


def rules(sandbox: Sandbox, cwd: Path) -> Callable[[Path], Mount]:
    """What a command in ``cwd`` may do with each resolved path, for tools that act in its place.

    These can keep what no mount can: a hidden path or a hook that does not exist yet.
    """
    mounts = mounts_for(sandbox, cwd, {})
    for folder in [cwd, *map(Path, sandbox.write)]:
        for hook in map(folder.joinpath, _HOOKS.split()):
            if _rule_for(hook, mounts) == "write":
                mounts.setdefault(hook, "read")
    for name in sandbox.read:
        mounts.setdefault(Path(name), "read")
    for name in (*sandbox.hide, "/dev", "/proc"):
        mounts[Path(name)] = "hidden"
    return lambda path: _rule_for(path, mounts)


def _find_bubblewrap(sandbox: Sandbox) -> str:
    if sys.platform != "linux":
        raise OSError("a Sandbox can be enforced only on Linux. Run this in a Linux container")
    # Not where an earlier command could have left a `bwrap` of its own, such as `.venv/bin`.
    folders = [
        folder
        for folder in os.get_exec_path()
        if os.path.isabs(folder) and not _is_under(Path(folder).resolve(), sandbox.write)
    ]
    program = shutil.which("bwrap", path=os.pathsep.join(folders))
    if program is None:
        raise OSError(
            "a Sandbox needs `bwrap` on PATH, outside the folders that it may write. "
            "Install bubblewrap, as with `apt install bubblewrap`"
        )
    return program


def _credentials(env: Mapping[str, str]) -> Iterator[str]:
    """Where credentials are usually kept, by us and by a command that has ``env``."""
    import pwd  # which Windows lacks

    homes = {os.path.expanduser("~"), env.get("HOME", "")}
    with suppress(KeyError):
        homes.add(pwd.getpwuid(os.getuid()).pw_dir)  # ssh goes by this, whatever HOME says
    folders = [(variable, os.environ.get(variable, "")) for variable in _CREDENTIALS]
    for home in homes:
        folders.append(("HOME", home))
        folders += [(variable, os.path.join(home, name)) for variable, name in _XDG.items()]
    for variable, folder in set(folders):
        if os.path.isabs(folder):
            yield from (f"{folder}/{name}" for name in _CREDENTIALS[variable].split())
    for variable in _MOVED_BY.split():
        yield from os.environ.get(variable, "").split(os.pathsep)


def mounts_for(
    sandbox: Sandbox, cwd: Path, env: Mapping[str, str], needed: Iterable[Path] = ()
) -> dict[Path, Mount]:
    """The mounts of a command in ``cwd``, were it to start now."""
    mounts: dict[Path, Mount] = {Path("/"): "read"}
    for name in filter(os.path.isdir, _EMPTIED):
        mounts[Path(name).resolve()] = "empty"
    for name in _credentials(env):
        if os.path.isfile(name) or os.path.isdir(name):  # and not /dev/null, which turns one off
            mounts[Path(name).resolve()] = "hidden"
    if _rule_for(cwd, mounts) == "hidden" and not _is_under(cwd, sandbox.hide):
        mounts.setdefault(cwd, "read")  # some CLIs keep worktrees beside their login
    given: dict[str, Mount] = dict.fromkeys(filter(os.path.exists, sandbox.read), "read")
    given.update(dict.fromkeys(sandbox.write, "write"))
    for name, may in given.items():
        if not os.path.exists(name):
            raise OSError(f"its Sandbox may {may} {name!r}, which does not exist. Create it first")
        if os.path.realpath(name) != name:
            raise OSError(f"its Sandbox may {may} {name!r}, which has since become a link")
        mounts[Path(name)] = may
    for name in filter(os.path.exists, sandbox.hide):
        mounts[Path(name).resolve()] = "hidden"

    for folder in [cwd, *map(Path, sandbox.write)]:
        for hook in filter(os.path.exists, map(folder.joinpath, _HOOKS.split())):
            if _rule_for(hook.resolve(), mounts) == "write":
                mounts.setdefault(hook.resolve(), "read")
        if repository := _repository_of_worktree(folder):
            needed = [*needed, repository]
            if _rule_for(folder, mounts) == "write":
                # It tells git where to find its settings, and settings can name commands.
                mounts.setdefault(folder / ".git", "read")
        # Git LFS stores a copy of each file that git looks at, even for `git status`.
        store = (repository or folder / ".git") / "lfs"
        if os.path.isdir(store) and _rule_for(store.resolve(), mounts) in ("read", "empty"):
            mounts.setdefault(store.resolve(), "empty")
    for path in sorted({cwd, *needed}):
        is_lost = path not in mounts and _rule_for(path, mounts) == "empty"
        if is_lost and os.path.exists(path) and _rule_for(path.resolve(), mounts) != "hidden":
            mounts[path] = "read"

    # A mount point cannot be renamed. Any other folder above a hidden path could be, and the next
    # command would find the secret under its new name. A read-only path could so be replaced.
    for path in [path for path, mount in mounts.items() if mount in ("hidden", "read")]:
        for parent in path.parents:
            if _rule_for(parent, mounts) == "write":
                mounts[parent] = "write"
    return mounts


def _rule_for(path: Path, mounts: Mapping[Path, Mount]) -> Mount:
    return next(mounts[each] for each in (path, *path.parents) if each in mounts)


def _is_under(path: Path, folders: Iterable[str]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _needed(argv: Sequence[str], cwd: Path, env: Mapping[str, str]) -> Iterator[Path]:
    """What a command could not start without, should it lie in ``/tmp`` or ``/run``."""
    folders = [os.path.normpath(cwd / folder) for folder in os.get_exec_path(env)]
    if os.sep in argv[0]:
        program = shutil.which(cwd / argv[0])
    else:
        program = shutil.which(argv[0], path=os.pathsep.join(folders))
    if program is None:
        raise FileNotFoundError(argv[0])
    files = [os.path.normpath(cwd / each) for each in (program, *argv[1:])]
    files.append(os.path.realpath(program))
    files.append(os.path.realpath("/etc/resolv.conf"))  # often a link into /run
    for path in map(Path, [*folders, *filter(os.path.isfile, files)]):
        # A link to a folder would show, under another name, whatever is hidden inside it.
        if os.path.isfile(path) or path.resolve() == path:
            yield path
        yield from filter(_is_installation, path.parents)


def _is_installation(folder: Path) -> bool:
    is_packages = folder.name == "node_modules" or os.path.isfile(folder / "pyvenv.cfg")
    return is_packages and folder.resolve() == folder


def _repository_of_worktree(folder: Path) -> Path | None:
    """Where git keeps the history of ``folder``, if that is a linked worktree."""
    link = folder / ".git"
    if not os.path.isfile(link):
        return None
    entry = named_in(link)
    # A command may have written the link. Only the repository can confirm it.
    if entry.parent.name != "worktrees" or not os.path.isfile(entry / "gitdir"):
        return None
    return entry.parent.parent if named_in(entry / "gitdir") == link else None


def named_in(file: Path) -> Path:
    """Where one of the two files leads, by which a worktree and its repository name each other."""
    with file.open("rb") as stream:
        line = os.fsdecode(stream.readline(4096)).replace("\0", "")
    return Path(os.path.realpath(file.parent / line.rstrip("\r\n").removeprefix("gitdir: ")))
