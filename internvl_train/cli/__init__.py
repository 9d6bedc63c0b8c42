"""The command line's entry point, which turns a user's mistake or a stop into a message and an exit status."""

import sys
import time

from internvl_train.cli.commands import app
from internvl_train.distributed.ranks import launched_local_rank
from internvl_train.errors import Stopped, UserError, exit_immediately, user_message
from internvl_train.process_setup import allow_many_open_files

_SECONDS_FOR_FIRST_RANK_TO_REPORT = 5


def main() -> None:
    """Run the command in `sys.argv`, and end the process."""
    allow_many_open_files()
    # A name that the terminal cannot show must not end a run.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="internvl-train")
    except Stopped as stopped:
        exit_immediately(stopped.status)
    except (UserError, OSError) as error:
        message = user_message(error)
        if not message:
            raise
        # All ranks meet the same mistake. A node's first rank reports it, and the launcher ends those that wait here.
        if launched_local_rank() != 0:
            time.sleep(_SECONDS_FOR_FIRST_RANK_TO_REPORT)
        sys.exit(f"Error: {message}")
