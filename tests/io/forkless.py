"""A file system of local files whose client, like gRPC's, is of no use in a process that was forked after its use."""

import os

from fsspec.implementations.local import LocalFileSystem


class ForklessFileSystem(LocalFileSystem):
    first_user = None

    def __init__(self, **options):
        super().__init__(**options)
        type(self).first_user = self.first_user or os.getpid()
        if self.first_user != os.getpid():
            raise ValueError("the client was inherited")

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("forkless://"))
