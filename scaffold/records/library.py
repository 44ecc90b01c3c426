"""Find out where this copy of the library came from, and name it as a pip requirement."""

import functools
import importlib.metadata
import json
import re
from pathlib import Path

from scaffold.env import TEMPLATE, git, head_commit

DISTRIBUTION = "torch-scaffold"


@functools.cache
def requirement() -> str:
    """Return the requirement that installs exactly this version, such as `torch-scaffold @ git+https://…@COMMIT`."""
    package_folder = Path(__file__).resolve().parents[1]
    if package_folder == TEMPLATE:  # Only an installed package has the template inside it.
        return _requirement_of_installed_package()
    return _requirement_of_clone(TEMPLATE)


def version_in(requirement: str) -> str:
    """Return the commit, checksum or version number that a requirement ends with, or "" if it names a plain folder.

    This part is the same wherever the library was installed from.
    """
    match = re.search(r"[@=]([\w.+]+)$", requirement)
    if not match:
        return ""
    return match[1]


def _requirement_of_clone(clone: Path) -> str:
    """Name the clone's commit at its remote if it has been pushed, and in the clone itself if not."""
    commit = None
    if (clone / ".git").exists():
        commit = head_commit(clone)
    if commit is None:
        return f"{DISTRIBUTION} @ {clone.as_uri()}"
    location = str(clone)
    remote_branches = git(clone, "branch", "--remotes", "--list", "origin/*", "--contains", commit)
    if remote_branches:
        location = git(clone, "remote", "get-url", "origin") or ""
        location = location.strip()
    return _git_requirement(_as_url(location, clone), commit)


def _requirement_of_installed_package() -> str:
    installed = importlib.metadata.distribution(DISTRIBUTION)
    # pip writes this file when it installs from a URL, as PEP 610 describes.
    source = json.loads(installed.read_text("direct_url.json") or "{}")
    if "vcs_info" in source:
        return _git_requirement(source["url"], source["vcs_info"]["commit_id"])
    if "url" not in source:
        return f"{DISTRIBUTION}=={installed.version}"
    url = source["url"]
    hashes = source.get("archive_info", {}).get("hashes", {})
    if hashes.get("sha256"):
        url += f"#sha256={hashes['sha256']}"
    return f"{DISTRIBUTION} @ {url}"


def _git_requirement(url: str, commit: str) -> str:
    url = url.replace("file:///", "file://localhost/")  # The pip that comes with Python 3.11 needs a host name.
    return f"{DISTRIBUTION} @ git+{url}@{commit}"


def _as_url(location: str, clone: Path) -> str:
    """Turn a git remote, which may also be a path or `user@host:path`, into a URL that pip accepts."""
    if "://" in location:
        return re.sub(r"^(https?://)[^/]*@", r"\1", location)  # Drop the user part, which may be an access token.
    host_and_path = re.fullmatch(r"([^/]{2,}):(.*)", location)
    if host_and_path:
        host, path = host_and_path.groups()
        return f"ssh://{host}/{path}"
    return (clone / location).resolve().as_uri()
