# A toolchain file: WebAssembly, with Clang and wasi-libc. For the WASI SDK, set CMAKE_C_COMPILER to its clang.
list(APPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_LIST_DIR}) # for Platform/WASI.cmake, which CMake has only from 3.31
set(CMAKE_SYSTEM_NAME WASI)
set(CMAKE_SYSTEM_PROCESSOR wasm32)
set(CMAKE_C_COMPILER_TARGET wasm32-wasi)
if(NOT CMAKE_C_COMPILER)
  set(CMAKE_C_COMPILER clang)
endif()
set(CMAKE_EXECUTABLE_SUFFIX_C .wasm) # CMake resets the one that names no language
set(CMAKE_C_FLAGS_INIT -msimd128)
# The default stack of 64 KiB is too small. Placed first, one that overflows traps, and overwrites nothing.
set(CMAKE_EXE_LINKER_FLAGS_INIT -Wl,-z,stack-size=1048576,--stack-first,--max-memory=4294967296)
