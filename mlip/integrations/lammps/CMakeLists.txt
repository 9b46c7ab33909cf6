# Builds mlipplugin.so for another machine or another LAMMPS. Use the compiler and the MPI that built that LAMMPS:
#
#   cmake -B build -D LAMMPS_HEADERS=$HOME/lammps/src && cmake --build build
#
# The plugin is then in the folder build.
cmake_minimum_required(VERSION 3.16)
project(mlipplugin CXX)

set(LAMMPS_HEADERS "" CACHE PATH "The folder with LAMMPS's pair.h")
set(LAMMPS_SIZES SMALLBIG CACHE STRING "As in the build of LAMMPS: SMALLBIG or BIGBIG")
set(LAMMPS_DATE "" CACHE STRING "The version, as in 20250722; only for headers without version.h")
option(BUILD_MPI "As in the build of LAMMPS" ON)
set(PROCESSOR -march=native CACHE STRING "Flags for the processor that will run it, such as -march=x86-64-v3")
if(NOT EXISTS "${LAMMPS_HEADERS}/pair.h")
  message(FATAL_ERROR "Give -D LAMMPS_HEADERS=FOLDER, with the src folder that LAMMPS was built from")
endif()

add_library(mlipplugin MODULE pair_mlip.cpp engine.cpp)
set_target_properties(mlipplugin PROPERTIES PREFIX "" SUFFIX .so CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
target_include_directories(mlipplugin PRIVATE "${LAMMPS_HEADERS}")
target_compile_definitions(mlipplugin PRIVATE LAMMPS_${LAMMPS_SIZES})
if(LAMMPS_DATE)
  target_compile_definitions(mlipplugin PRIVATE LAMMPS_DATE=${LAMMPS_DATE})
endif()
separate_arguments(PROCESSOR)
target_compile_options(mlipplugin PRIVATE -O3 -fno-math-errno -ffp-contract=fast -pthread ${PROCESSOR})
target_link_options(mlipplugin PRIVATE -pthread "$<IF:$<PLATFORM_ID:Darwin>,LINKER:-undefined$<COMMA>dynamic_lookup,LINKER:-z$<COMMA>nodelete>")
if(BUILD_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI REQUIRED)
  target_link_libraries(mlipplugin PRIVATE MPI::MPI_CXX)
else()
  target_include_directories(mlipplugin PRIVATE "${LAMMPS_HEADERS}/STUBS")
endif()
