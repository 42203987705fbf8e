"""usage: check_install.py CHECKOUT. Fails unless the installed package is all of it and no more."""

import sys
from importlib.metadata import files
from pathlib import Path

checkout = Path(sys.argv[1])
wanted = {"memruntime/py.typed"}
for pattern in "*.py", "*.cl":
    for file in (checkout / "memruntime").rglob(pattern):
        wanted.add(file.relative_to(checkout).as_posix())

installed = {
    file.as_posix()
    for file in files("memruntime")
    if file.suffix != ".pyc"
    and not file.parts[0].endswith(".dist-info")
    and file.parts[-2:] != ("bin", "memruntime")
}
if installed != wanted:
    sys.exit(f"missing: {sorted(wanted - installed)}\nunexpected: {sorted(installed - wanted)}")
kernels = sum(name.endswith(".cl") for name in installed)
print(f"{len(installed)} files, all under memruntime/, with py.typed and {kernels} .cl files")
