"""exports.py PUBLIC INTERNAL: checks that the first library exports what the headers declare, and nothing else.

The second has the same code and exports all of it, which shows what the first may have left out.
"""

import re
import subprocess
import sys
from pathlib import Path

INCLUDE = Path(__file__).parents[2] / "include/peerheap"
C_FUNCTIONS = set(re.findall(r"^(?!typedef)\w.* (peerheap_\w+)\(", (INCLUDE / "peerheap.h").read_text(), re.MULTILINE))
HEADERS = "".join(path.read_text() for path in INCLUDE.glob("*.hpp"))
CLASSES = set(re.findall(r"^(?:class|struct) (\w+)[^;]*\{", HEADERS, re.MULTILINE))
FUNCTIONS = set(re.findall(r"^[\w\[][^(=\n]* (\w+)\(", HEADERS, re.MULTILINE))
USED_BY_INLINE_CODE = set(re.findall(r"^(?!\s*friend).*detail::(\w+)\(", HEADERS, re.MULTILINE))


def symbols(library, kinds):
    listing = subprocess.check_output(["nm", "--dynamic", "--demangle", "--defined-only", library], text=True)
    rows = (line.split(" ", 2) for line in listing.splitlines())
    return {name.partition("@")[0] for _, kind, name in rows if kind in kinds}


def is_public(symbol):
    match re.sub(r"^(typeinfo( name)?|vtable) for |[(\[].*", "", symbol).split("::"):
        case ["peerheap", "detail", function]:
            return function in USED_BY_INLINE_CODE
        case ["peerheap", name]:
            return name in FUNCTIONS | CLASSES
        case ["peerheap", owner, _]:
            return owner in CLASSES
    return symbol in C_FUNCTIONS


exported = symbols(sys.argv[1], "BDRTVWu")
faults = [f"exported, and not public: {symbol}" for symbol in exported if not is_public(symbol)]
faults += [
    f"public, and not exported: {symbol}" for symbol in symbols(sys.argv[2], "T") - exported if is_public(symbol)
]
faults += [f"declared in peerheap.h, and not exported: {name}" for name in C_FUNCTIONS - exported]
if not any(symbol.startswith("peerheap::all_reduce(") for symbol in exported):
    faults.append("all_reduce is not among the exports")
print("\n".join(sorted(faults)) or f"{len(exported)} symbols are exported, all of them public")
sys.exit(bool(faults))
