"""usage: check_names.py WHEEL... Fails if the package uses a name that a wheel of pyopencl lacks.

Only its compiled module differs between platforms, and each name that it binds is a string in it.
"""

import ast
import re
import sys
import zipfile
from pathlib import Path

from pyopencl import _cl

# Reached only once `driver.create_svm`, which is looked up with a default, has been found.
GUARDED = {"SVM", "svm_capabilities", "svm_ptr", "buf"}
# Likewise in dropin/watching.py, which looks for the first of them.
GUARDED |= {"SVMAllocation", "SVMAllocator", "SVMPool", "PooledSVM", "SVMPointer"}
# launch/shifting.py catches the AttributeError.
GUARDED |= {"max_global_variable_size", "GLOBAL_VARIABLE_TOTAL_SIZE"}

bound = set(vars(_cl))
bound.update(name for kind in vars(_cl).values() if isinstance(kind, type) for name in vars(kind))
here = Path(_cl.__file__).read_bytes()

certain, possible, own = {}, {}, set()
for file in (Path(__file__).parents[1] / "memruntime").rglob("*.py"):
    for node in ast.walk(ast.parse(file.read_bytes())):
        match node:
            case ast.FunctionDef(name) | ast.AnnAssign(ast.Name(name)):
                own.add(name)
            case ast.Attribute(ast.Name("self"), name):
                own.add(name)
            case ast.Attribute(owner, name):
                on_pyopencl = re.fullmatch(r"_?cl(\.\w+)*", ast.unparse(owner))
                (certain if on_pyopencl else possible)[name] = f"{file}:{node.lineno}"
            case ast.ImportFrom(str(module), aliases) if module.startswith("pyopencl"):
                certain.update({alias.name: f"{file}:{node.lineno}" for alias in aliases})
# An attribute of an unknown object is taken for pyopencl's, unless the package defines one so named.
used = {name: place for name, place in possible.items() if name not in own} | certain


def holds(binary, name):
    """A property such as `device.max_samplers` is made from a constant in capitals."""
    return any(spelling.encode() + b"\0" in binary for spelling in (name, name.upper()))


compiled = [name for name in used if name in bound - GUARDED and holds(here, name)]
missing = []
for path in sys.argv[1:]:
    with zipfile.ZipFile(path) as wheel:
        (module,) = filter(re.compile(r"pyopencl/_cl\b.*\.(so|pyd)$").match, wheel.namelist())
        binary = wheel.read(module)
    lacks = [name for name in compiled if not holds(binary, name)]
    missing += [f"{used[name]}: {name} is not in {Path(path).name}" for name in lacks]
if missing or not compiled:
    sys.exit("\n".join(missing) or "no name of pyopencl's was found in the package")
print(f"{len(compiled)} names are in all {len(sys.argv) - 1} wheels")
