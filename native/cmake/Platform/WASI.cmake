# Its presence is enough: wasi.cmake has the settings.
