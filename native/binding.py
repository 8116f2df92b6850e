"""cffi's declarations, taken from the C header. The build runs this through cffi-gen-src."""

import re
from pathlib import Path

from cffi import FFI

header = (Path(__file__).parent / "include" / "intattn.h").read_text()
header = re.sub(r"#ifdef __cplusplus.*?#endif", "", header, flags=re.DOTALL)

ffibuilder = FFI()
ffibuilder.cdef(re.sub(r"^#.*$", "", header, flags=re.MULTILINE))
ffibuilder.set_source("intattn._native", '#include "intattn.h"')
