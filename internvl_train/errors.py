"""The failures that are not bugs."""

from internvl_train.wording import shortened


class UserError(Exception):
    """A mistake that the user can fix. The message names the file, row or key, and the fix."""


class BadSample(Exception):
    """One row cannot be used. The message is the reason that goes into `skipped.jsonl`."""

    def __str__(self) -> str:
        return shortened(super().__str__(), 600)


class DamagedFile(Exception):
    """No more of a file can be read. Whoever knows the user's name for the file makes a `UserError` of it."""
