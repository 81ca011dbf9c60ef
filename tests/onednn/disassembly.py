"""What instructions a generated kernel holds."""

import re
import shutil
import subprocess
from tempfile import NamedTemporaryFile

OBJDUMP = shutil.which("objdump")


def avx512_instructions(code):
    """Those of an object file that are EVEX-encoded (first byte 62), or use a mask register."""
    with NamedTemporaryFile() as file:
        file.write(code)
        file.flush()
        listing = subprocess.check_output([OBJDUMP, "-d", "--insn-width=16", file.name], text=True)
    assert "\tret" in listing, listing
    return re.findall(r"^.*(?::\t62 |%zmm|%k[0-7]).*$", listing, re.MULTILINE)
