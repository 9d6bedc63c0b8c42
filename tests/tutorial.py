"""Follows docs/tutorial.md in a folder. `python -m tests.tutorial FOLDER` does so with the real models."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.launching import ROOT, TIMEOUT_SECONDS, free_port

STAMPS = "/usr/share/tuxpaint/stamps"


def follow_tutorial(folder, stamps=STAMPS):
    """Save each block whose first line names a file, and run the shell blocks. Return what they printed."""
    page = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8").replace("8000", free_port())
    page = page.replace(STAMPS, str(stamps))
    script = ""
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL):
        if language in ("python", "yaml"):
            (folder / code.split()[1]).write_text(code)
        elif language == "bash":
            script += code
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "XDG_CACHE_HOME": str(folder / "cache"),
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
        "CUDA_VISIBLE_DEVICES": "",
        "NO_PROXY": "127.0.0.1",
    }
    with (folder / "output.txt").open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-ec", script], cwd=folder, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        shell.wait(2 * TIMEOUT_SECONDS)
    finally:
        with suppress(ProcessLookupError):  # After a failure, the server is still there.
            os.killpg(shell.pid, signal.SIGKILL)
    printed = (folder / "output.txt").read_text()
    assert shell.returncode == 0, printed
    return printed


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir(parents=True)
    print(follow_tutorial(folder))
