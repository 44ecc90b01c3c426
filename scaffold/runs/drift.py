"""How two records of code differ."""

from pathlib import Path

from scaffold.errors import listed


def load_code(folder: Path) -> dict[str, bytes]:
    """The files of a `code/` folder, by name."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def package_changes(old: dict[str, bytes], new: dict[str, bytes]) -> list[str]:
    then, now = (
        dict(line.split("==", 1) for line in each.get("packages.txt", b"").decode().splitlines()) for each in (old, new)
    )
    names = sorted(name for name in then | now if then.get(name) != now.get(name))
    return [f"{name} {then.get(name, 'absent')} -> {now.get(name, 'absent')}" for name in names]


def changed_files(old: dict[str, bytes], new: dict[str, bytes]) -> list[str]:
    names = (old | new).keys() - {"packages.txt", "source.json"}
    return sorted(name for name in names if old.get(name) != new.get(name))


def drift(old: dict[str, bytes], new: dict[str, bytes]) -> list[str]:
    """A line for the code and a line for the packages, if they differ."""
    found = {"code": changed_files(old, new), "packages": package_changes(old, new)}
    return [f"{kind}: {listed(changes)}" for kind, changes in found.items() if changes]
