"""The command line."""

import os
import sys
import time

from internvl_train.cli.commands import app
from internvl_train.errors import UserError


def main() -> None:
    # Our own checks report what transformers would warn about, in terms of the user's config.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app(prog_name="internvl-train")
    except UserError as error:
        _fail(str(error))
    except OSError as error:
        if error.filename is None:
            raise
        _fail(f"{error.filename}: {error.strerror}. Check the path, its permissions and the free space.")


def _fail(message: str) -> None:
    # Ranks mostly fail alike. If a node's first rank has, its launcher ends the others before they repeat it.
    if os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(5)
    sys.exit(f"Error: {message}")
