"""Runs the installed library on an emulated CPU that has AVX2 but not AVX-512.

It goes through ctypes, because importing JAX under emulation takes a minute.
"""

import ctypes
import sys
import tempfile

library, handle = ctypes.CDLL(sys.argv[1]), ctypes.c_int32()
for name in ("instruction_set", "open_mapping", "read_mapping"):
    getattr(library, f"moejax_{name}").restype = ctypes.c_char_p
assert [library.moejax_instruction_set(i) for i in range(3)] == [b"avx2", b"portable", None]
with tempfile.NamedTemporaryFile() as file:
    file.truncate(1 << 22)
    shape = ctypes.c_int64(1), ctypes.c_int64(64)
    assert not library.moejax_open_mapping(file.name.encode(), *shape, ctypes.byref(handle))
    assert not library.moejax_read_mapping(b"avx2", 2, handle, 0)
    assert b"cannot run" in library.moejax_read_mapping(b"avx512_vnni", 2, handle, 0)
print("The installed library runs without AVX-512")
