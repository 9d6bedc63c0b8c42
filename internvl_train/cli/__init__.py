"""The command line."""

import atexit
import os
import sys
import time

from internvl_train.cli.commands import app
from internvl_train.errors import Stopped, UserError, exit_immediately, explain
from internvl_train.process_setup import allow_many_open_files


def main() -> None:
    allow_many_open_files()
    # A name that the terminal cannot show must not end a run.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    succeeded = False
    # Registered first, so it runs last. While Python shuts down, a process group's thread that frees a tensor aborts
    # the process, and a launcher would report a finished job as failed.
    atexit.register(lambda: succeeded and "WORLD_SIZE" in os.environ and exit_immediately(0))
    try:
        app(prog_name="internvl-train")
    except SystemExit as end:
        succeeded = not end.code
        raise
    except Stopped as request:
        exit_immediately(request.status)
    except (UserError, OSError) as error:
        if not (message := explain(error)):
            raise
        # Ranks read the config alike. If a node's first rank fails, its launcher ends the others before they repeat it.
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(5)
        sys.exit(f"Error: {message}")
