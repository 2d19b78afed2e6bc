"""Packages `dagagent.airflow_runtime` as the zipapp that the agent installs at `.dagagent/.checker.py`."""

import io
import stat
import zipfile
from importlib import resources

from dagagent import airflow_runtime

ZIPAPP_PACKAGE = "_dagagent_runtime"
"""The name of the package in the archive. DAG files run in the same interpreter, and may import `dagagent` itself."""

_ENTRY_POINT = f"""\
import os, sys, time

try:
    mtime = os.stat(sys.argv[0]).st_mtime_ns
    from {ZIPAPP_PACKAGE}.__main__ import main
    if os.stat(sys.argv[0]).st_mtime_ns != mtime:
        raise ImportError("the zipapp was replaced during its import")
except Exception:
    if "--second-attempt" in sys.argv:
        raise
    while not os.path.exists(sys.argv[0]):
        time.sleep(1)
    os.execv(sys.executable, [sys.executable, *sys.argv, "--second-attempt"])
main()
""".encode()
"""`zipimport` caches the members' offsets, so an import can raise any exception if the agent replaces the archive."""
_MEMBER_TIMESTAMP = (1980, 1, 1, 0, 0, 0)  # The earliest that the zip format can represent.
_MEMBER_MODE = stat.S_IFREG | 0o644


def build_zipapp() -> bytes:
    """Return a zip archive of the runtime's modules that `python` can execute.

    The bytes depend only on the names and the content of the modules. The agent replaces an installed archive that
    differs, which restarts every checker. The members are therefore sorted, have a fixed timestamp and mode, and are
    not compressed, since the compressed bytes vary with the zlib build.
    """
    members = {"__main__.py": _ENTRY_POINT}
    for module_file in resources.files(airflow_runtime).iterdir():
        if module_file.name.endswith(".py"):
            members[f"{ZIPAPP_PACKAGE}/{module_file.name}"] = module_file.read_bytes()

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, source in sorted(members.items()):
            member = zipfile.ZipInfo(name, date_time=_MEMBER_TIMESTAMP)
            member.external_attr = _MEMBER_MODE << 16
            archive.writestr(member, source, compress_type=zipfile.ZIP_STORED)
    return buffer.getvalue()
