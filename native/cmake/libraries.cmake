# The plain libraries, the example program, and what lets other projects find them once they are installed.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

add_library(intattn_static STATIC ${objects})
set_target_properties(intattn_static PROPERTIES OUTPUT_NAME intattn EXPORT_NAME static)
target_link_libraries(intattn_static INTERFACE ${system_libraries})
add_library(intattn::static ALIAS intattn_static)
set(libraries intattn_static)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "WASI")
  add_library(intattn SHARED ${objects})
  target_link_libraries(intattn PRIVATE ${system_libraries})
  target_link_options(intattn PRIVATE ${self_contained})
  add_library(intattn::intattn ALIAS intattn)
  list(APPEND libraries intattn)
endif()

if(WIN32) # which knows no visibility, so the exports are listed: every function that the headers declare
  file(GLOB headers include/*.h)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers})
  set(exports EXPORTS)
  foreach(header ${headers})
    file(READ ${header} text)
    string(REGEX REPLACE "typedef [^(;]*\\(" "" text "${text}")
    string(REGEX MATCHALL "intattn_[a-z0-9_]+\\(" calls "${text}")
    list(TRANSFORM calls REPLACE "\\(" "")
    list(APPEND exports ${calls})
  endforeach()
  list(REMOVE_DUPLICATES exports) # inline functions call some
  list(JOIN exports "\n" exports)
  file(CONFIGURE OUTPUT intattn.def CONTENT "${exports}\n")
  target_sources(intattn PRIVATE ${PROJECT_BINARY_DIR}/intattn.def)
endif()

foreach(library ${libraries})
  target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                               $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
endforeach()

add_executable(intattn-generate examples/generate.c)
target_link_libraries(intattn-generate PRIVATE settings intattn_static)
target_link_options(intattn-generate PRIVATE ${self_contained})

if(CMAKE_SYSTEM_NAME STREQUAL "WASI") # the module inside the page that verifier/build.py makes
  add_executable(verifier EXCLUDE_FROM_ALL verifier/bridge.c)
  target_link_libraries(verifier PRIVATE settings intattn_static)
  target_link_options(verifier PRIVATE -mexec-model=reactor -Wl,--strip-all)
endif()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/intattn)
install(TARGETS ${libraries} EXPORT intattn)
install(TARGETS intattn-generate)
install(FILES include/intattn.h include/intattn_model.h TYPE INCLUDE)
install(EXPORT intattn NAMESPACE intattn:: FILE intattnConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(intattnConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/intattnConfigVersion.cmake DESTINATION ${package_folder})

# Its paths are relative to itself, so the installed tree may move.
file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/intattn.pc.in intattn.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/intattn.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
