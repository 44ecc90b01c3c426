import os
import shutil
from pathlib import Path

import pytest

from tests.release.kinds import archive_of


@pytest.fixture
def unpack(lab, made_once):
    """Copies one folder of a release's archive into the lab's working directory."""

    def copy(release, name):
        archive = archive_of(release)
        if "BITWISE_ARCHIVES" in os.environ:
            archive = Path(os.environ["BITWISE_ARCHIVES"], archive.name)
        unpacked = made_once(archive, lambda folder: shutil.unpack_archive(archive, folder, filter="data"))
        shutil.copytree(unpacked / name, lab.path, symlinks=True, dirs_exist_ok=True)

    return copy
