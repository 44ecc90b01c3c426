"""Renews the object store clients of a dataset in a forked loader worker, where their event loop does not run."""

import os
import sys
from typing import Any

from scaffold.state.walk import walk


def renew_fsspec_clients(dataset: Any) -> None:
    """Give each asynchronous fsspec file system that `dataset` holds, as of s3fs, a connection of this process."""
    module = sys.modules.get("fsspec.asyn")
    if module is None:
        return
    for node in walk(dataset, enter=lambda node: not isinstance(node.value, module.AsyncFileSystem)):
        client = node.value
        if isinstance(client, module.AsyncFileSystem) and client._pid != os.getpid():
            # The object is changed in place, because the dataset may refer to it in several ways.
            make, arguments = client.__reduce__()
            renewed = vars(make(*arguments))
            vars(client).clear()
            vars(client).update(renewed)
