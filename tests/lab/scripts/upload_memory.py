"""Uploads files of 100 and of 400 MB to a URL, and prints the peak memory after each, in kB."""

import re
import sys
import tempfile
from pathlib import Path

from scaffold.base.remote import Remote

remote = Remote(sys.argv[1])
for megabytes in (100, 400):
    with tempfile.TemporaryFile() as file:
        file.truncate(megabytes * 10**6)
        remote.put("large", file)
    assert remote.sizes() == {"large": megabytes * 10**6}
    print(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
remote.delete("large")
