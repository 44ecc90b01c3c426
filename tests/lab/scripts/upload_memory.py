"""Uploads files of 100 and of 400 MB to a URL. After each, prints the peak memory in kB, with that of the helper."""

import re
import sys
from pathlib import Path

from scaffold.base.remote import Remote

remote = Remote(sys.argv[1])
large = Path("large")
for megabytes in (100, 400):
    with large.open("wb") as file:
        file.truncate(megabytes * 10**6)
    with large.open("rb") as file:
        remote.put("large", file)
    assert remote.sizes() == {"large": megabytes * 10**6}
    [helper] = remote._client.start().pids
    statuses = [Path(f"/proc/{pid}/status").read_text() for pid in ("self", helper)]
    print(sum(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses))
remote.delete("large")
