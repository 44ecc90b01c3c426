"""python -m tests.pretend_gpu KIND:COUNT COMMAND…"""

import os
import subprocess
import sys
import tempfile

from tests.pretend_gpu import build, environment, why_unavailable

if len(sys.argv) < 3 or ":" not in sys.argv[1]:
    sys.exit(__doc__)
if reason := why_unavailable():
    sys.exit(reason)
with tempfile.TemporaryDirectory() as scratch:
    variables = environment(build(scratch), *sys.argv[1].split(":"))
    sys.exit(subprocess.run(sys.argv[2:], env=os.environ | variables).returncode)
