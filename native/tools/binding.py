"""cffi's declarations, taken from the C headers. The build runs this through cffi-gen-src."""

import re
from pathlib import Path

from cffi import FFI

include = Path(__file__).parents[1] / "include"
names = "intattn.h", "intattn_model.h", "intattn_internal.h"
header = "".join((include / name).read_text("utf-8") for name in names)
header = re.sub(r"#ifdef __cplusplus.*?#endif", "", header, flags=re.DOTALL)
header = re.sub(r"static inline (.*?) \{.*?\n\}", r"\1;", header, flags=re.DOTALL)

ffibuilder = FFI()
ffibuilder.cdef(re.sub(r"^#.*$", "", header, flags=re.MULTILINE))
ffibuilder.set_source("intattn._native", '#include "intattn_internal.h"')
