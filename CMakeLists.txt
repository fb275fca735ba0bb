cmake_minimum_required(VERSION 3.21)
project(fastelbo LANGUAGES C)

set(CMAKE_C_STANDARD 11)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
include(UseCython)

# Cython looks for fastelbo._native.NAME's declarations under that path.
set(declarations_root ${CMAKE_BINARY_DIR}/declarations)
file(GLOB declarations RELATIVE ${CMAKE_SOURCE_DIR}/csrc CONFIGURE_DEPENDS csrc/*.pxd)
foreach(file IN LISTS declarations)
  configure_file(csrc/${file} ${declarations_root}/fastelbo/_native/${file} COPYONLY)
endforeach()

set(directives boundscheck=False,wraparound=False,cdivision=True,initializedcheck=False,auto_pickle=False)

# Each csrc/NAME.pyx becomes the module fastelbo._native.NAME.
file(GLOB sources CONFIGURE_DEPENDS csrc/*.pyx)
foreach(source IN LISTS sources)
  get_filename_component(name ${source} NAME_WE)
  cython_transpile(
    ${source} LANGUAGE C MODULE_NAME fastelbo._native.${name} OUTPUT_VARIABLE generated
    CYTHON_ARGS -3 -I ${declarations_root} -X ${directives}
  )
  python_add_library(${name} MODULE WITH_SOABI ${generated})
  target_include_directories(${name} PRIVATE csrc)
  target_link_libraries(${name} PRIVATE Python::NumPy)
  target_compile_definitions(${name} PRIVATE NPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION)
  if(MSVC)
    target_compile_options(${name} PRIVATE /experimental:c11atomics) # Visual Studio 17.5 or later
  else()
    # Setting errno would keep sqrt out of vector loops. -fopenmp-simd reads pragmas and links no runtime.
    target_compile_options(${name} PRIVATE -fno-math-errno -fopenmp-simd)
  endif()
  install(TARGETS ${name} DESTINATION fastelbo/_native)
endforeach()
