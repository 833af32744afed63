"""Finds FSDP2's test files in a folder or an archive of PyTorch's source."""

import tarfile
from pathlib import Path, PurePath

FOLDER = "test/distributed/_composable/fsdp"


def find_tests(source: Path, scratch: Path) -> list[Path]:
    """The files of an archive are unpacked into `scratch`."""
    if source.is_dir():
        folder = source / FOLDER
    else:
        folder = scratch
        try:
            _unpack(source, scratch)
        except (OSError, EOFError, tarfile.TarError) as error:
            reason = str(error).partition("\n")[0].rstrip(":")
            raise SystemExit(f"{source} is not a folder or a tar archive: {reason}") from None
    files = sorted(folder.glob("test_*.py"))
    if not files:
        raise SystemExit(f"{source} has no tests in {FOLDER}; expected PyTorch's source")
    return files


def _unpack(source: Path, scratch: Path) -> None:
    with tarfile.open(source) as archive:
        for member in archive:
            path = PurePath(member.name)
            if path.match(f"{FOLDER}/*.py") and (content := archive.extractfile(member)):
                (scratch / path.name).write_bytes(content.read())
