"""The real coding CLIs, against a scripted model.

The tests are in coding/. They run with no network but loopback, and none of this machine's
environment, home folder or CLIs.
"""

import os
import sys
import tempfile
from pathlib import Path

import pytest
import trio

from tests.live.programs import coding_clis
from trio_agents.processes import run_command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it takes a network namespace")

ROOT = Path(__file__).parents[2]
MACHINE_SETTINGS = {
    "claude": "/etc/claude-code",
    "codex": "/etc/codex",
    "gemini": "/etc/gemini-cli",
    "opencode": "/etc/opencode",
}
ACP = ["gemini", "opencode"]


@pytest.fixture(scope="module")
def installed():
    return coding_clis()


@pytest.mark.parametrize("cli", ["claude", "codex", "pi", "acpx", *ACP])
async def test_a_real_cli(installed, cli):
    if cli in MACHINE_SETTINGS and await trio.Path(MACHINE_SETTINGS[cli]).exists():
        pytest.skip(f"{cli} would read this machine's settings in {MACHINE_SETTINGS[cli]}")
    isolate = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    loopback = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    file = "acp_cases.py" if cli in ACP else "cases.py"
    cases = [sys.executable, "-m", "pytest", "-qrs", "--tb=short", f"tests/live/coding/{file}"]
    # Codex wants its home outside /tmp, and the CLIs look for settings in every folder above.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home, trio.fail_after(400):
        path = os.pathsep.join([*map(str, installed), "/usr/sbin", "/usr/bin", "/sbin", "/bin"])
        done = await run_command(
            [*isolate, *loopback, *cases, "-p", "no:cacheprovider", f"--basetemp={home}/tests"],
            cwd=ROOT,
            env={"HOME": home, "PATH": path, "CLI": cli, "CLI_FOLDER": str(installed[0])},
            check=False,
            on_line=print,
        )
    assert done.returncode == 0
