cmake_minimum_required(VERSION 3.26)
project(cudnn_jax LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# Every header comes from a wheel among the build requirements, so no CUDA toolkit is needed.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(';'.join(filter(None, sys.path)), end='')"
  OUTPUT_VARIABLE python_path
  COMMAND_ERROR_IS_FATAL ANY)

nanobind_add_module(_extension STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  cc/callback.cc
  cc/cudnn_graph.cc
  cc/device.cc
  cc/handlers.cc
  cc/libraries.cc
  cc/module.cc
  cc/plan.cc
  cc/plan_store.cc
  cc/sequence.cc
  cc/step.cc)

foreach(header xla/ffi/api/ffi.h cudnn_frontend.h cudnn.h cuda.h crt/host_config.h nvrtc.h)
  unset(folder)
  find_path(folder ${header}
    PATHS ${CUDNN_JAX_HEADER_WHEELS} ${python_path}
    PATH_SUFFIXES jaxlib/include include nvidia/cudnn_jit/include nvidia/cudnn/include nvidia/cu13/include
    NO_DEFAULT_PATH NO_CACHE REQUIRED)
  target_include_directories(_extension SYSTEM PRIVATE "${folder}")
endforeach()

target_compile_definitions(_extension PRIVATE NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING)
target_compile_options(_extension PRIVATE -Wall -Wextra -O2)
target_link_libraries(_extension PRIVATE ${CMAKE_DL_LIBS})

option(CUDNN_JAX_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
if(CUDNN_JAX_SANITIZE)
  target_compile_options(_extension PRIVATE -O0 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(_extension PRIVATE -fsanitize=address,undefined)
endif()

install(TARGETS _extension LIBRARY DESTINATION cudnn_jax/_runtime)
