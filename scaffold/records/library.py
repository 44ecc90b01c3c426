"""Where this copy of the library came from, as pip would name it."""

import functools
import importlib.metadata
import json
import re
from pathlib import Path

from scaffold.env import TEMPLATE, git

DISTRIBUTION = "torch-scaffold"


@functools.cache
def requirement() -> str:
    """Such as `torch-scaffold @ git+https://…@COMMIT`: what installs this very version."""
    if (clone := TEMPLATE) != Path(__file__).resolve().parents[1]:
        if not (clone / ".git").exists() or not (commit := (git(clone, "rev-parse", "HEAD") or "").strip()):
            return f"{DISTRIBUTION} @ {clone.as_uri()}"
        is_pushed = git(clone, "branch", "--remotes", "--list", "origin/*", "--contains", commit)
        origin = (git(clone, "remote", "get-url", "origin") or "").strip() if is_pushed else str(clone)
        return _from_git(_as_url(origin, clone), commit)
    installed = importlib.metadata.distribution(DISTRIBUTION)
    source = json.loads(installed.read_text("direct_url.json") or "{}")  # pip leaves it, as PEP 610 describes.
    if "vcs_info" in source:
        return _from_git(source["url"], source["vcs_info"]["commit_id"])
    if "url" in source:
        digest = source.get("archive_info", {}).get("hashes", {}).get("sha256")
        return f"{DISTRIBUTION} @ {source['url']}{f'#sha256={digest}' if digest else ''}"
    return f"{DISTRIBUTION}=={installed.version}"


def version_in(requirement: str) -> str:
    """Its commit, digest or number, which is the same wherever it was installed from. A plain folder has none."""
    return match[1] if (match := re.search(r"[@=]([\w.+]+)$", requirement)) else ""


def _from_git(url: str, commit: str) -> str:
    with_host = url.replace("file:///", "file://localhost/")  # The pip that comes with Python 3.11 wants one.
    return f"{DISTRIBUTION} @ git+{with_host}@{commit}"


def _as_url(origin: str, clone: Path) -> str:
    """Git also takes a path, and `user@host:path`. A web address may hold a token, which is dropped."""
    if "://" in origin:
        return re.sub(r"^(https?://)[^/]*@", r"\1", origin)
    if short := re.fullmatch(r"([^/]{2,}):(.*)", origin):
        return f"ssh://{short[1]}/{short[2]}"
    return (clone / origin).resolve().as_uri()
