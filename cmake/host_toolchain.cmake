# Finds the C++ compiler and Python's headers, which every module needs. Sets host_unavailable_reason to what is missing.
include_guard()

set(host_unavailable_reason "")
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  set(host_unavailable_reason "there was no C++ compiler (install g++ or Clang, or name one in CXX)")
  return()
endif()

enable_language(CXX)
find_package(Python COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
if(NOT Python_Development.Module_FOUND)
  set(host_unavailable_reason "Python's headers were missing (Debian has them in python3-dev)")
endif()
